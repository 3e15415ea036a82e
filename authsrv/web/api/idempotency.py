"""Answering a repeat of an `Idempotency-Key` with the first reply, and doing nothing again.

A reply can hold a new key's secret, so it is stored encrypted. The encryption key is made from the
admin token and the header, and the database holds neither. A reply about a user is erased with
their account.
"""

import base64
import json
import os
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from flask import Response, request
from flask.typing import ResponseReturnValue

from authsrv.core.errors import NotFound, RequestError
from authsrv.core.secrets import digest
from authsrv.domain.connections import submissions
from authsrv.guard.protocol.oauth import bearer_token
from authsrv.web.context import db
from authsrv.web.forms import create_once

HEADER = "Idempotency-Key"
MAX_LENGTH = 255
_NONCE_BYTES = 12


class KeyReused(RequestError):
    status = 422
    code = "idempotency_key_reused"


def answer_once(status: int, run: Callable[[], bytes]) -> ResponseReturnValue:
    """Reply with what `run` returns, and commit. A refusal is not remembered."""
    token, key = bearer_token(request.headers["Authorization"]), request.headers[HEADER].strip()
    if not 0 < len(key) <= MAX_LENGTH:
        raise RequestError(f"{HEADER}: Use 1 to {MAX_LENGTH} characters.")
    claim = f"request of {token} {key}"
    cipher = AESGCM(digest(f"reply to {token} {key}"))
    # The request is the cipher's associated data, so a different one cannot decrypt the reply.
    body = request.get_json(force=True, silent=True) or {}
    asked = json.dumps([request.path, body], sort_keys=True).encode()

    def create() -> tuple[str, Response]:
        content, nonce = run(), os.urandom(_NONCE_BYTES)
        if user_id := _user_in(content):
            submissions.mark_personal(db(), claim, user_id)
        sealed = base64.b64encode(nonce + cipher.encrypt(nonce, content, asked))
        return sealed.decode(), Response(content, status, mimetype="application/json")

    def repeat(stored: str) -> Response:
        if stored == submissions.ERASED:
            raise NotFound(f"{HEADER}: It was used for an account that has since been deleted.")
        sealed = base64.b64decode(stored)
        try:
            content = cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], asked)
        except InvalidTag:
            raise KeyReused(f"{HEADER}: It was used for a different request.") from None
        return Response(content, status, {"Idempotent-Replayed": "true"}, "application/json")

    return create_once(create, repeat, claim)


def _user_in(content: bytes) -> str | None:
    """Return the id of the user that a reply describes, or whose connection it describes."""
    reply = json.loads(content or "{}")
    user_id: str | None = reply.get("user_id") or reply.get("id")
    return user_id
