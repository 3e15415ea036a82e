"""Whose share of the worker a request to Flask uses. This lets nobody in: the views do that."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

import sqlalchemy as sa
from flask import Flask, Request
from pydantic import BaseModel, ValidationError

from authsrv.core.db.keyed_query import KeyedQuery
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.core.secrets import basic_credentials, digest
from authsrv.domain.accounts.models import BrowserSession
from authsrv.domain.connections.introspection import RESOURCE_ID
from authsrv.domain.connections.models import Connection, Token
from authsrv.domain.operator.admin_tokens import AdminToken
from authsrv.domain.resources.resources import Secrets
from authsrv.guard.http.asgi import Exchange
from authsrv.guard.http.shares import Party
from authsrv.guard.protocol.addresses import client_address, network_of
from authsrv.guard.protocol.oauth import bearer_token
from authsrv.server.lookups import Lookups

_TOKEN_FIELD = re.compile(rb"(?:^|&)(?:refresh_token|code|token)=([\w-]+)")


class _Holder(NamedTuple):
    """Whose a secret is. One that has ended must not use up its owner's share."""

    digest: bytes
    kind: Literal["account", "browser", "server"]
    name: str
    expires_at: datetime | None
    connection_expires_at: datetime | None


_ACCOUNT, _BROWSER, _SERVER = (
    sa.literal_column(f"'{kind}'", sa.Text).label("kind")
    for kind in ("account", "browser", "server")
)
_TOKENS = (
    sa.select(Token.digest, _ACCOUNT, Connection.user_id, Token.expires_at, Connection.expires_at)
    .join(Connection, Connection.id == Token.connection_id)
    .where(Connection.closed_at.is_(None), Token.spent_at.is_(None))
)
_SESSIONS = sa.select(
    BrowserSession.digest, _BROWSER, BrowserSession.user_id, BrowserSession.expires_at, sa.null()
)
# The operator's backend must be able to pause and revoke while strangers are turned away.
_ADMINS = sa.select(AdminToken.digest, _SERVER, AdminToken.name, sa.null(), sa.null())
_ADMINS = _ADMINS.where(AdminToken.revoked_at.is_(None))
_HOLDERS = KeyedQuery(_Holder, sa.select(sa.union_all(_TOKENS, _SESSIONS, _ADMINS).subquery()))


class _ApiBody(BaseModel):
    token: str


class Parties:
    def __init__(self, node: Node, app: Flask, resources: Lookups[Secrets]) -> None:
        self._node, self._app, self._resources = node, app, resources
        self._holders = Lookups(_HOLDERS, node.database_url)

    async def aclose(self) -> None:
        await self._holders.aclose()

    async def of(self, client: Exchange, body: bytes) -> Party:
        with suppress(RequestError):  # the database is down, which the view will report
            if party := await self._known(client, body):
                return party
        return self.network(client)

    def network(self, client: Exchange) -> Party:
        hops, proxies = client.header(b"x-forwarded-for"), self._node.settings.trusted_proxies
        return Party("network", network_of(client_address(client.peer, hops, proxies)))

    async def _known(self, client: Exchange, body: bytes) -> Party | None:
        header = client.header(b"authorization")
        if party := await self._holder(_token_in(client, body) or bearer_token(header)):
            return party
        resource_id, secret = basic_credentials(header) or ("", "")
        if RESOURCE_ID.fullmatch(resource_id):
            secrets = await self._resources.find(resource_id)
            if secrets and secrets.accept(secret, self._node.clock()):
                return Party("server", resource_id)
        return await self._holder(self._session_in(client.header(b"cookie")))

    async def _holder(self, secret: str | None) -> Party | None:
        if not (secret and (found := await self._holders.find(digest(secret)))):
            return None
        ends = filter(None, (found.expires_at, found.connection_expires_at))
        is_live = all(self._node.clock() < end for end in ends)
        return Party(found.kind, found.name) if is_live else None

    def _session_in(self, cookies: str) -> str | None:
        if not cookies:
            return None
        request = Request({"HTTP_COOKIE": cookies}, populate_request=False)
        session = self._app.session_interface.open_session(self._app, request)
        return session.get("_user_id") if session else None


def _token_in(client: Exchange, body: bytes) -> str | None:
    """Return the app's token or the key that a request is about."""
    if client.scope["path"] in ("/token", "/revoke"):
        return found[1].decode() if (found := _TOKEN_FIELD.search(body)) else None
    if body and client.scope["path"].startswith("/api/"):
        with suppress(ValidationError):
            return _ApiBody.model_validate_json(body).token
    return None
