"""State that a client carries for the guard, and can neither read nor change."""

import hashlib
import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from authsrv.guard.callers import Caller


class Sealer:
    def __init__(self, secret: str) -> None:
        self._cipher = AESSIV(hashlib.sha512(f"authsrv.guard {secret}".encode()).digest())

    def seal(self, purpose: str, value: object) -> str:
        sealed = self._cipher.encrypt(json.dumps(value).encode(), [purpose.encode()])
        return urlsafe_b64encode(sealed).decode().rstrip("=")

    def unseal(self, purpose: str, text: object) -> Any:
        """Return the value, or None if `text` was not sealed for this purpose."""
        try:
            sealed = urlsafe_b64decode(f"{text}==")
            return json.loads(self._cipher.decrypt(sealed, [purpose.encode()]))
        except (ValueError, InvalidTag):
            return None

    def seal_for(self, who: Caller, purpose: str, value: object) -> str:
        """Seal a value that belongs to the caller's connection, such as a session's id."""
        return self.seal(purpose, [value, _short(who.holder), _app_of(who), len(who.scopes)])

    def unseal_for(self, who: Caller, purpose: str, text: str) -> Any:
        """Return the value if it is this caller's, and otherwise None.

        An app steps up by signing in again, which opens a new connection, and then goes on in its
        old session. So a value also belongs to the same app for the same agent, with more access.
        """
        value, holder, app, scopes = self.unseal(purpose, text) or [None] * 4
        stepped_up = app is not None and app == _app_of(who) and len(who.scopes) > scopes
        return value if holder == _short(who.holder) or stepped_up else None


def _app_of(who: Caller) -> str | None:
    is_app = who.credential == "app"
    return _short(repr((who.user_id, who.agent_id, who.client_id))) if is_app else None


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
