"""The Flask application: wiring only."""

import logging
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, Request
from flask_cors import CORS
from werkzeug.routing import MapAdapter

from authsrv.core import ASSETS, logs
from authsrv.core.db.engine import DATABASE_SECONDS, statement_timeout
from authsrv.core.node import Node
from authsrv.core.settings import Settings, load_settings
from authsrv.domain.accounts.external import check_provider
from authsrv.guard.protocol.write_fields import MAX_REQUEST_BYTES
from authsrv.web import (
    access_log,
    api,
    confirming,
    context,
    errors,
    monitoring,
    session,
    templating,
)
from authsrv.web.oauth import authorize, discovery, tokens
from authsrv.web.portal import (
    account,
    activity,
    agents,
    approvals,
    connections,
    keys,
    notifications,
    passkeys,
    payees,
)
from authsrv.web.signin import confirm, login, visits, wallet

_VIEWS = (
    *(discovery, authorize, tokens, login, wallet, confirm, api),
    *(connections, agents, payees, keys, approvals, activity, account, passkeys, notifications),
)
_FOR_BROWSER_CLIENTS = [r"/\.well-known/.*", "/register$", "/token$", "/revoke$"]


class _App(Flask):
    def wsgi_app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        environ[access_log.LINE_KEY] = access_log.LogLine(environ["REQUEST_METHOD"])
        access_log.new_request_id()
        with statement_timeout(DATABASE_SECONDS):
            return super().wsgi_app(environ, start_response)

    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        """Route as if the issuer was asked. A Host such as `a..b` would break every `url_for`."""
        if request is None:
            return None
        issuer = urlsplit(self.extensions["node"].settings.issuer)
        asked = {**request.environ, "HTTP_HOST": issuer.netloc, "wsgi.url_scheme": issuer.scheme}
        return self.url_map.bind_to_environ(asked)

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func  # nothing here is async, and Flask would inspect each hook at each request

    def log_exception(self, exc_info: Any) -> None:
        self.logger.error("A reply failed", exc_info=exc_info)  # Flask would quote the path


def create_app(node: Node | None = None) -> Flask:
    if node is None:  # under a WSGI server
        logs.configure()
        node = Node(load_settings(), migrate=True)
    check_provider(node)
    app = _App("authsrv", template_folder=ASSETS / "templates", static_folder=ASSETS / "static")
    app.secret_key = node.secret_key
    app.config.update(MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES, SEND_FILE_MAX_AGE_DEFAULT=600)
    logging.getLogger("authlib").setLevel(logging.INFO)  # at DEBUG it logs tokens

    app.after_request(access_log.finish)
    context.install(app, node)
    session.install(app, node.settings.on_https, confirming.put_off_until_signed_in)
    app.before_request(confirming.resume_step)
    app.register_error_handler(Exception, errors.respond)  # Flask's own would log the path
    templating.install(app, node.settings)
    CORS(
        app,
        resources=_FOR_BROWSER_CLIENTS,
        send_wildcard=True,
        max_age=86400,
        expose_headers=["WWW-Authenticate", "Retry-After"],
    )

    for views in _VIEWS:
        app.register_blueprint(views.blueprint)
    monitoring.install(app, node.settings)
    _install_sign_in_sites(app, node.settings)
    return app


def _install_sign_in_sites(app: Flask, settings: Settings) -> None:
    if settings.offers("external") and settings.login_url:
        visits.install(app, visits.HandOff())
    if settings.google_client_id or settings.oidc_issuer:
        from authsrv.web.signin import openid  # its client libraries slow the start

        if settings.offers("google"):
            visits.install(app, openid.google(app, settings))
        if settings.offers("external") and settings.oidc_issuer:
            visits.install(app, openid.operators_provider(app, settings))
