"""Clients that register themselves (RFC 7591), and those that the operator adds."""

from datetime import datetime

from sqlalchemy.orm import Session

from authsrv.core.secrets import digest, new_id, new_secret
from authsrv.domain.clients.client_metadata import (
    AUTH_METHODS,
    SECRET_METHODS,
    InvalidMetadata,
    Metadata,
)
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.clients.redirects import check_redirect_uri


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
