"""How a client proves who it is: by nothing, a secret, or an assertion (RFC 6749 §2.3, 7523 §3)."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote_plus

from joserfc import jwk, jws
from joserfc.errors import JoseError
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from authsrv.core.db.engine import insert_new
from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.node import Node
from authsrv.core.rate_limits import Relayed
from authsrv.core.secrets import basic_credentials, digest, matches
from authsrv.domain.clients.documents import USABLE_FOR, fetch_keys
from authsrv.domain.clients.models import Client, ClientKind, SpentAssertion

ASSERTION_TYPE = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "ES256", "ES384", "Ed25519"]
KEYS_FRESH_FOR = timedelta(hours=1)
_LEEWAY = 60
_LONGEST_LIFE = timedelta(hours=24).total_seconds()
# RFC 7515 §4: a header parameter that is not understood is ignored.
_REGISTRY = jws.JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
# Keys and assertions are a stranger's JSON, and joserfc lets its shape raise any of these.
_UNREADABLE = (JoseError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


class InvalidClient(RequestError):
    status = 401
    code = "invalid_client"


class UnknownClient(InvalidClient):
    message = "This client is not known. Register again."


class Claims(BaseModel):
    iss: str
    sub: str
    aud: str | list[str]
    exp: float
    nbf: float = 0
    jti: str = Field(min_length=1)


@dataclass(frozen=True)
class Credentials:
    client_id: str
    secret: str | None
    assertion: str | None


def read_credentials(form: Mapping[str, str], header: str | None) -> Credentials:
    """Read who the client says it is, from its form and its Authorization header."""
    basic = basic_credentials(header) or ("", "")
    basic_id, basic_secret = map(unquote_plus, basic)  # RFC 6749 §2.3.1
    secret, assertion = form.get("client_secret"), form.get("client_assertion")
    if sum(map(bool, (basic_secret, secret, assertion))) > 1:
        raise RequestError("Use one way to authenticate the client.")
    if assertion and form.get("client_assertion_type") != ASSERTION_TYPE:
        raise InvalidClient(f"client_assertion_type must be {ASSERTION_TYPE}.")
    asserted_id = _claims(assertion).sub if assertion else ""
    names = {basic_id, form.get("client_id", ""), asserted_id} - {""}
    if len(names) > 1:
        raise RequestError("The request names two clients.")
    if not names:
        raise UnknownClient(cause="The request names no client.")
    return Credentials(names.pop(), basic_secret or secret, assertion)


def authenticate(
    node: Node, db: Session, client: Client, sent: Credentials, endpoint: str, user_id: str | None
) -> None:
    """Verify whatever credential was sent. Spending an assertion commits.

    `user_id` is set if a code or token of this client came with the request.
    """
    if client.blocked_at:
        raise UnknownClient(cause="The client is blocked.")
    if sent.assertion:
        _check_signature(node, db, client, sent.assertion, user_id)
        audiences = {node.url(path) for path in ("", "/", "/token", endpoint)}
        _spend(db, _claims(sent.assertion), audiences, node.clock())
        db.commit()
    elif sent.secret:
        if not matches(sent.secret, client.secret_digest):
            raise InvalidClient("The client secret is wrong.")
    elif not client.public:
        raise InvalidClient("This client must authenticate.")


def _claims(assertion: str) -> Claims:
    """Return the claims without verifying them, to learn which client's keys to verify with."""
    try:
        return Claims.model_validate_json(jws.extract_compact(assertion.encode()).payload)
    except _UNREADABLE:
        raise InvalidClient(
            "client_assertion must be a JWT with iss, sub, aud, exp and jti."
        ) from None


def _check_signature(
    node: Node, db: Session, client: Client, assertion: str, user_id: str | None
) -> None:
    """Raise unless one of the client's keys signed. If they must be fetched, this commits."""
    fetched_at = client.jwks_fetched_at if client.jwks_uri else client.fetched_at
    age = node.clock() - fetched_at if fetched_at else timedelta.max
    signed = _is_signed_by(assertion, client.jwks)
    # A public client needs no key at all, so a stale key is safe to accept without a fetch.
    trusted = signed and (client.public or age < KEYS_FRESH_FOR)
    # Anyone can forge an assertion, so only a holder of this client's token causes a fetch.
    if not trusted and user_id and (client.jwks_uri or client.kind is ClientKind.DOCUMENT):
        try:
            fetch_keys(node, db, client, Relayed(f"{client.id} {user_id}", client.id))
            signed = _is_signed_by(assertion, client.jwks)
        except RequestError:
            if not (signed and age < USABLE_FOR):
                # Not invalid_client: the key may be new, and apps answer that by signing out.
                raise Unavailable("The client's keys cannot be read just now. Try again.") from None
    if not signed:
        raise InvalidClient("The assertion is not signed by a key that the client published.")


def _is_signed_by(assertion: str, jwks: dict[str, Any] | None) -> bool:
    for key in jwks["keys"] if jwks else ():
        with suppress(*_UNREADABLE):
            jws.deserialize_compact(assertion, jwk.import_key(key), registry=_REGISTRY)
            return True
    return False


def _spend(db: Session, claims: Claims, audiences: set[str], now: datetime) -> None:
    addressed = {claims.aud} if isinstance(claims.aud, str) else set(claims.aud)
    # An assertion that is also good somewhere else could have been replayed from there.
    if claims.iss != claims.sub or not addressed or not addressed <= audiences:
        raise InvalidClient("The assertion's iss must be the client, and its aud this server.")
    moment = now.timestamp()
    if not (
        moment - _LEEWAY < claims.exp < moment + _LONGEST_LIFE and claims.nbf < moment + _LEEWAY
    ):
        raise InvalidClient("The assertion has expired, is not valid yet, or lasts over a day.")
    key = digest(f"{claims.sub} {claims.jti}")
    expires_at = datetime.fromtimestamp(claims.exp + _LEEWAY, UTC)
    if not insert_new(db, SpentAssertion, digest=key, expires_at=expires_at):
        raise InvalidClient("The assertion's jti was used before.")
