"""What an app says about itself (RFC 7591 §2), the rules for its redirect URIs, and registering it.

A metadata document has the same fields. Scopes are not read, since the user chooses one; and every
client that can use the code grant gets the refresh grant too.
"""

import json
import re
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError, field_validator
from sqlalchemy.orm import Session

from authsrv.core.errors import RequestError
from authsrv.core.secrets import digest, new_id, new_secret
from authsrv.core.text import MAX_NAME, one_line
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.guard.protocol.urls import is_loopback, split_url

SECRET_METHODS = ("client_secret_basic", "client_secret_post")
AUTH_METHODS = ("none", *SECRET_METHODS, "private_key_jwt")
THIS_DEVICE = "localhost"
_MAX_KEYS = 20
_MAX_STORED = 8192  # anyone may register or publish a document, so a row must stay small
# Check marks, and the quotation marks that pages set a name in: a name must not look vouched for.
_DISGUISES = re.compile("[\u2611\u2705\u2713\u2714\U0001f5f8\U0001f5f9\u201c-\u201f]")
# Schemes that run script, read files, or hand the code to a browser or to the network.
_NOT_AN_APP = re.compile(
    r"about|blob|content|data|file|filesystem|jar|view-source|.*script|intent|mailto|sms|tel|urn"
    r"|s?ftps?|smb|wss?|.*https?|(brave|chrome|firefox|googlechrome|microsoft-edge|ms-|opera).*"
    r"|localhost"  # someone left out the http://
)


class InvalidMetadata(RequestError):
    code = "invalid_client_metadata"


class NoRedirect(InvalidMetadata):
    code = "invalid_redirect_uri"


class Metadata(BaseModel):
    client_id: str | None = None
    client_name: str | None = None
    redirect_uris: list[str] = Field(min_length=1, max_length=20)
    token_endpoint_auth_method: str | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    grant_types: list[str] | None = None
    response_types: list[str] | None = None
    jwks_uri: str | None = None
    jwks: dict[str, Any] | None = None

    @field_validator("jwks_uri")
    @classmethod
    def _https_only(cls, url: str | None) -> str | None:
        if url and split_url(url).scheme != "https":
            raise ValueError("must use https")
        return url or None

    @field_validator("jwks")
    @classmethod
    def _public_only(cls, jwks: dict[str, Any] | None) -> dict[str, Any] | None:
        kept = public_keys(jwks) if jwks else None
        return kept if kept and kept["keys"] else None

    @property
    def name(self) -> str:
        plain = one_line(_DISGUISES.sub("", self.client_name or ""))
        return plain[:MAX_NAME].strip() or "Unnamed app"

    @property
    def uses_codes(self) -> bool:
        """Whether the client allows the code flow. Any other grants that it lists are ignored."""
        grants, responses = self.grant_types, self.response_types
        return (not grants or "authorization_code" in grants) and (
            not responses or "code" in responses
        )

    @property
    def has_keys(self) -> bool:
        return bool(self.jwks_uri or self.jwks)


def public_keys(jwks: object) -> dict[str, Any]:
    """Return the public keys of a JWK set. A published secret or private key proves nothing."""
    keys = jwks.get("keys") if isinstance(jwks, dict) else None
    if not isinstance(keys, list):
        raise ValueError("must be a JWK set")
    public = [key for key in keys if isinstance(key, dict) and not key.keys() & {"d", "k"}]
    texts = ({name: v for name, v in key.items() if v and isinstance(v, str)} for key in public)
    return {"keys": [key for key in texts if "kty" in key][:_MAX_KEYS]}


def parse_metadata(body: bytes) -> Metadata:
    try:
        metadata = Metadata.model_validate_json(body.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidMetadata("The metadata must be JSON in UTF-8.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        field = fault["loc"][0] if fault["loc"] else "The metadata"
        if (field, fault["type"]) == ("redirect_uris", "too_short"):
            raise NoRedirect("redirect_uris is empty.") from None
        code = "invalid_redirect_uri" if field == "redirect_uris" else ""
        raise InvalidMetadata(f"{field}: {fault['msg']}.", code=code) from None
    if len(json.dumps([metadata.redirect_uris, metadata.jwks])) > _MAX_STORED:
        raise InvalidMetadata("redirect_uris and jwks may take 8 KiB together.")
    return metadata


def auth_method(metadata: Metadata) -> str:
    return metadata.token_endpoint_auth_method or "client_secret_basic"  # RFC 7591 §2


def register(
    db: Session, metadata: Metadata, kind: ClientKind, now: datetime
) -> tuple[Client, str | None]:
    """Store a client. Returns it with its secret, if its method has one."""
    method = auth_method(metadata)
    if method not in AUTH_METHODS:
        raise InvalidMetadata(
            f"token_endpoint_auth_method must be one of {', '.join(AUTH_METHODS)}."
        )
    if not metadata.uses_codes:
        raise InvalidMetadata("Only the authorization code flow is offered.")
    signs = method == "private_key_jwt"
    if signs and not metadata.has_keys:
        raise InvalidMetadata("private_key_jwt needs jwks_uri, or a public key in jwks.")
    for uri in metadata.redirect_uris:
        check_redirect_uri(uri)
    secret = new_secret("cs") if method in SECRET_METHODS else None
    client = Client(
        id=new_id("app"),
        kind=kind,
        name=metadata.name,
        redirect_uris=metadata.redirect_uris,
        public=method == "none",
        secret_digest=digest(secret) if secret else None,
        jwks_uri=metadata.jwks_uri if signs else None,
        jwks=metadata.jwks if signs and not metadata.jwks_uri else None,
        created_at=now,
    )
    db.add(client)
    return client, secret


def check_redirect_uri(uri: str) -> None:
    try:
        parts = split_url(uri)
        if parts.scheme == "http" and not is_loopback(parts):
            raise ValueError("must use https, unless it is on localhost, 127.0.0.1 or [::1]")
        if parts.scheme not in ("http", "https") and _NOT_AN_APP.fullmatch(parts.scheme):
            raise ValueError("has a scheme that is not allowed")
    except ValueError as error:
        raise RequestError(f"A redirect URI {error}.", code="invalid_redirect_uri") from None


def is_registered(uri: str, registered: list[str]) -> bool:
    """Return whether the URI matches exactly. A loopback URI may have any port (RFC 8252 §7.3)."""
    try:
        parts = split_url(uri)
    except ValueError:
        return False
    if parts.scheme == "http" and is_loopback(parts):
        return _without_port(uri) in map(_without_port, registered)
    return uri in registered


def destination(uri: str) -> str:
    """Return the site that a URI leads to, or only its custom scheme, whose host is unproven."""
    parts = urlsplit(uri)
    if is_loopback(parts):
        return THIS_DEVICE
    return str(parts.hostname) if parts.scheme == "https" else f"{parts.scheme}://"


def is_on_device(destination: str) -> bool:
    return destination == THIS_DEVICE or destination.endswith("://")


def _without_port(uri: str) -> str:
    return re.sub(r"^(http://[^/?]*?):[0-9]+(?=[/?]|$)", r"\1", uri)
