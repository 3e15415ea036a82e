"""Client authentication at /token and /revoke."""

from urllib.parse import unquote_plus

from flask import request
from sqlalchemy import bindparam, select

from authsrv.core.authorization_header import read_authorization
from authsrv.core.errors import Refusal
from authsrv.core.secrets import matches
from authsrv.domain.clients.assertions import (
    ASSERTION_TYPE,
    InvalidClient,
    UnknownClient,
    read_claims,
    spend_assertion,
)
from authsrv.domain.clients.fetching import check_signature
from authsrv.domain.clients.models import Client
from authsrv.domain.connections.exchange import InvalidGrant
from authsrv.domain.connections.validation import TokenContext, find_token
from authsrv.web import access_log
from authsrv.web.context import db, node, now

# Built once and run without the ORM, which would take longer than the database does.
_CLIENT = select(Client.public, Client.secret_digest, Client.blocked_at).where(
    Client.id == bindparam("id")
)


def authenticated_token(parameter: str) -> TokenContext:
    """Authenticate the client that sent a code or token as `parameter`, and return its grant.

    Another client's token gets the same reply as an unknown one: it spends and ends nothing. Any
    credential that is sent is verified. A secret may come in the header or in the body.
    """
    form = request.form
    token = form.get(parameter, "")
    basic_id, basic_secret = _basic()
    assertion = form.get("client_assertion")
    if sum(map(bool, (basic_secret, form.get("client_secret"), assertion))) > 1:
        raise Refusal("Use one way to authenticate the client.")
    if assertion and form.get("client_assertion_type") != ASSERTION_TYPE:
        raise InvalidClient(f"client_assertion_type must be {ASSERTION_TYPE}.")
    claims = read_claims(assertion) if assertion else None

    names = {basic_id, form.get("client_id", ""), claims.sub if claims else ""} - {""}
    if len(names) > 1:
        raise Refusal("The request names two clients.")
    if not names:
        raise UnknownClient("The request names no client.")
    client_id, secret = names.pop(), basic_secret or form.get("client_secret")

    if not (secret or assertion):  # most apps: the grant tells all that is needed of the client
        context = find_token(db(), token)
        is_own = context and context.client_id == client_id
        if context and is_own and context.client_is_public and not context.client_blocked_at:
            access_log.identify(client_id=client_id, connection_id=context.connection_id)
            return context

    client = db().connection().execute(_CLIENT, {"id": client_id}).first()
    if client is None:  # what was sent is not logged, since it may be a misplaced secret
        raise UnknownClient
    access_log.identify(client_id=client_id)
    if client.blocked_at:
        raise UnknownClient("The client is blocked.")
    if assertion and claims:
        context = find_token(db(), token)
        user_id = context.user_id if context and context.client_id == client_id else None
        check_signature(node(), db(), client_id, assertion, user_id)
        audiences = {node().url(path) for path in ("", "/", "/token", request.path)}
        spend_assertion(db(), claims, audiences, now())
        db().commit()
    elif secret:
        if not matches(secret, client.secret_digest):
            raise InvalidClient("The client secret is wrong.")
    elif not client.public:
        raise InvalidClient("This client must authenticate.")
    return _own_token(token, parameter, client_id)


def _own_token(token: str, parameter: str, client_id: str) -> TokenContext:
    if not token:
        raise Refusal(f"{parameter} is missing.")
    if (context := find_token(db(), token)) is None:
        raise InvalidGrant(f"The {parameter} is unknown, or expired long ago.")
    access_log.identify(connection_id=context.connection_id)
    if context.client_id != client_id:
        raise InvalidGrant(f"The {parameter} was issued to {context.client_id or 'no client'}.")
    return context


def _basic() -> tuple[str, str]:
    sent = read_authorization(request.headers.get("Authorization"))
    if sent is None or sent.type != "basic":
        return "", ""
    return unquote_plus(sent.username or ""), unquote_plus(sent.password or "")  # RFC 6749 §2.3.1
