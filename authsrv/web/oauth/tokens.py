"""/token, /revoke (RFC 7009) and /introspect (RFC 7662)."""

from contextlib import suppress
from typing import Any

from flask import request
from flask.typing import ResponseReturnValue
from sqlalchemy.orm import Session

from authsrv.core.db.engine import OUTAGES
from authsrv.core.errors import RequestError
from authsrv.domain.clients.authentication import UnknownClient, authenticate, read_credentials
from authsrv.domain.clients.models import Client
from authsrv.domain.connections import exchange, introspection
from authsrv.domain.connections.exchange import InvalidGrant
from authsrv.domain.connections.introspection import CONFIRMED_WITHIN, SECRETS, UsageTracker
from authsrv.domain.connections.models import TokenKind
from authsrv.domain.connections.validation import TokenContext, find_token
from authsrv.domain.ownership.recheck import rechecked
from authsrv.web import access_log
from authsrv.web.context import MachineBlueprint, db, node, now
from authsrv.web.forms import check_single

blueprint = MachineBlueprint("tokens", __name__)


# For each grant type, the parameter that holds the grant, and what kind of token that must be.
GRANTS = {
    "authorization_code": ("code", TokenKind.CODE),
    "refresh_token": ("refresh_token", TokenKind.REFRESH),
}


@blueprint.post("/token")
def token() -> ResponseReturnValue:
    _check_form("grant_type")
    form = request.form
    if form["grant_type"] not in GRANTS:
        message = f"grant_type must be {' or '.join(GRANTS)}."
        raise RequestError(message, code="unsupported_grant_type")
    parameter, kind = GRANTS[form["grant_type"]]
    context = _authenticate_holder(parameter)
    exchange.check_grant(context, kind, form.getlist("resource"))

    def spend(session: Session) -> exchange.Tokens:
        if kind is TokenKind.REFRESH:
            return exchange.refresh(session, form[parameter], context, now())
        verifier, redirect_uri = form.get("code_verifier"), form.get("redirect_uri")
        return exchange.redeem_code(session, context, verifier, redirect_uri, now())

    tokens = exchange.commit_exchange(node(), db(), spend)
    expires_at = tokens.issued_at + exchange.ACCESS_LIFETIME
    lifetime = min(expires_at, context.ends_at or expires_at) - now()
    body = {
        "access_token": tokens.access,
        "token_type": "Bearer",
        "expires_in": round(lifetime.total_seconds()),
        "refresh_token": tokens.refresh,
        "scope": context.scopes,  # always the connection's own scopes
    }
    return body, {"Pragma": "no-cache"}  # RFC 6749 §5.1


@blueprint.post("/revoke")
def revoke() -> dict[str, Any]:
    """End the connection of an access or refresh token, if it is this client's own."""
    _check_form("token")
    try:
        context = _authenticate_holder("token")
    except InvalidGrant as refusal:  # RFC 7009 §2.2: the reply is 200 all the same
        access_log.line().refusal = refusal
        return {}
    exchange.revoke_token(db(), context, now())
    db().commit()
    return {}


@blueprint.post("/introspect")
def introspect() -> dict[str, Any]:
    """Answer under a plain WSGI server. Under `authsrv serve`, the ASGI front answers instead."""
    query = introspection.read_query(request.headers.get("Authorization"), request.get_data())
    context = find_token(db(), query.token)
    secrets = introspection.secrets_in(context, query) or SECRETS.find(db(), query.resource_id)
    introspection.authenticate(query.resource_id, query.secret or "", secrets, now())
    context = rechecked(node(), db(), context, CONFIRMED_WITHIN, query.resource_id)
    claims = introspection.answer(node(), query, context)
    db().close()  # the next step takes a connection of its own
    with suppress(*OUTAGES):  # no job runner flushes for a plain WSGI server
        node().shared(UsageTracker).commit()
    return claims


def _check_form(required: str) -> None:
    check_single(request.form, but={"resource"})
    if request.args:
        raise RequestError("Send parameters in the body, where they are not logged.")
    if not request.form.get(required):
        raise RequestError(f"Send {required} in a form-encoded body.")


def _authenticate_holder(parameter: str) -> TokenContext:
    """Authenticate the client, and return the context of its code or token in `parameter`."""
    sent = read_credentials(request.form, request.headers.get("Authorization"))
    token = request.form.get(parameter, "")
    context = find_token(db(), token)
    own = context if context and context.client_id == sent.client_id else None
    # Most apps send no credential and need none. Their token's row says so, which saves a query.
    needs_none = own and own.client_is_public and not own.client_blocked_at
    if sent.secret or sent.assertion or not needs_none:
        if (client := db().get(Client, sent.client_id)) is None:
            raise UnknownClient(cause="No client has the client_id that was sent.")
        # Logged only now, because an unknown id might be a misplaced secret.
        access_log.line().ids.update(client_id=client.id)
        authenticate(node(), db(), client, sent, request.path, own.user_id if own else None)
    if not token:
        raise RequestError(f"{parameter} is missing.")
    if sent.assertion:  # the token may have been revoked while the client's keys were fetched
        context = find_token(db(), token)
    if context is None:
        raise InvalidGrant(cause=f"The {parameter} is unknown, or expired long ago.")
    access_log.line().ids.update(client_id=sent.client_id, connection_id=context.connection_id)
    if context.client_id != sent.client_id:  # the reply is the same as for an unknown token
        raise InvalidGrant(
            cause=f"The {parameter} was issued to {context.client_id or 'no client'}."
        )
    return context
