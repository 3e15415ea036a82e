"""What an app does first: discovery (RFC 8414, 9728) and registration (RFC 7591)."""

from datetime import timedelta
from typing import Any

from flask import request

from authsrv.core.errors import NotFound
from authsrv.core.rate_limits import RateLimit
from authsrv.domain.clients.authentication import ALGORITHMS
from authsrv.domain.clients.models import ClientKind
from authsrv.domain.clients.registration import (
    AUTH_METHODS,
    SECRET_METHODS,
    NoRedirect,
    auth_method,
    parse_metadata,
    register,
)
from authsrv.domain.resources.models import DEFAULT_SCOPES
from authsrv.domain.resources.resources import all_resources, resource_to_describe
from authsrv.guard.config import resource_metadata
from authsrv.web.context import MachineBlueprint, db, limit, node, now, requested_host
from authsrv.web.oauth.tokens import GRANTS

blueprint = MachineBlueprint("metadata", __name__)
# High, because a hosted app registers for all its users from a few addresses.
REGISTRATIONS = (
    RateLimit("registrations", 600, timedelta(minutes=1)),
    RateLimit("registrations", 50_000, timedelta(days=1)),
)


@blueprint.get("/.well-known/oauth-authorization-server")
def authorization_server() -> dict[str, Any]:
    url = node().url
    scopes = [name for resource in all_resources(db()) for name in resource.scopes.names]
    return {
        "issuer": url(""),
        "authorization_endpoint": url("/authorize"),
        "token_endpoint": url("/token"),
        "registration_endpoint": url("/register"),
        "introspection_endpoint": url("/introspect"),
        "revocation_endpoint": url("/revoke"),
        "scopes_supported": list(dict.fromkeys(scopes or DEFAULT_SCOPES.names)),
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": list(GRANTS),
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": list(AUTH_METHODS),
        "token_endpoint_auth_signing_alg_values_supported": ALGORITHMS,
        "revocation_endpoint_auth_methods_supported": list(AUTH_METHODS),
        "revocation_endpoint_auth_signing_alg_values_supported": ALGORITHMS,
        "introspection_endpoint_auth_methods_supported": list(SECRET_METHODS),
        "authorization_response_iss_parameter_supported": True,
        "client_id_metadata_document_supported": True,
    }


@blueprint.get("/.well-known/oauth-protected-resource", strict_slashes=False)
@blueprint.get("/.well-known/oauth-protected-resource/<path:path>")
def protected_resource(path: str = "") -> dict[str, Any]:
    found = resource_to_describe(all_resources(db()), requested_host(), path)
    if found is None:
        raise NotFound("This host and path do not single out a registered resource.")
    resource, url = found
    return resource_metadata(url, resource.name, node().settings.issuer, resource.scopes.names)


@blueprint.post("/register")
def register_client() -> tuple[dict[str, Any], int]:
    try:
        metadata = parse_metadata(request.get_data())
    except NoRedirect as refusal:
        # Gemini CLI registers like this after a 401 or a 403, and shows the error to its model.
        advice = (
            "If this app's access has expired or was revoked, sign in again from the app. If it is"
            " connected and needs to do more, its owner can raise its access at"
        )
        raise NoRedirect(f"{refusal.message} {advice} {node().url('/connections')}") from None
    for rate_limit in REGISTRATIONS:
        limit(rate_limit)
    client, secret = register(db(), metadata, ClientKind.REGISTERED, now())
    db().commit()
    reply = {
        "client_id": client.id,
        "client_id_issued_at": int(client.created_at.timestamp()),
        "client_secret": secret,
        "client_secret_expires_at": 0 if secret else None,
        "client_name": client.name,
        "redirect_uris": client.redirect_uris,
        "token_endpoint_auth_method": auth_method(metadata),
        "grant_types": list(GRANTS),
        "response_types": ["code"],
        "jwks_uri": client.jwks_uri,
        "jwks": client.jwks,
    }
    # Some apps loop forever on a null.
    return {name: value for name, value in reply.items() if value is not None}, 201
