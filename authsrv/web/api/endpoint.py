"""Declaring an endpoint once, for both its route and its place in the OpenAPI document."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar, get_type_hints

from flask import Response, request
from pydantic import BaseModel, TypeAdapter
from werkzeug.routing import PathConverter

from authsrv.core.authorization_header import read_authorization
from authsrv.domain.connections.exchange import why_invalid
from authsrv.domain.connections.introspection import CONFIRMED_WITHIN, Unconfirmed, UnknownResource
from authsrv.domain.connections.models import TokenKind
from authsrv.domain.connections.validation import TokenContext, Validity
from authsrv.domain.keys.bootstrap import InvalidToken
from authsrv.domain.ownership.recheck import validate_with_recheck
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import authenticate_resource
from authsrv.web import access_log
from authsrv.web.context import MachineBlueprint, db, node, now
from authsrv.web.forms import json_body

blueprint = MachineBlueprint("api", __name__, url_prefix="/api/v1")


class _AnyPathConverter(PathConverter):
    """Like `path`, but also matches an external id that begins with a slash."""

    regex = ".+?"
    part_isolating = False


blueprint.record_once(lambda state: state.app.url_map.converters.update(anything=_AnyPathConverter))

Handler = TypeVar("Handler", bound=Callable[..., Any])


class Auth(Enum):
    """The credentials that an endpoint requires."""

    RESOURCE = "resource"
    BOOTSTRAP = "bootstrap"
    ANYONE = "anyone"  # none, but a resource may send its own


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    auth: Auth
    status: int
    handler: Callable[..., Any]
    body: type[BaseModel] | None
    reply: TypeAdapter[Any] | None

    @property
    def parameters(self) -> list[str]:
        return re.findall(r"(\w+)>", self.path)


ENDPOINTS: list[Endpoint] = []


def endpoint(method: str, path: str, auth: Auth, status: int = 200) -> Callable[[Handler], Handler]:
    """Route to a handler that takes `caller` and perhaps `body`. Its types are the schema."""

    def register(handler: Handler) -> Handler:
        hints = get_type_hints(handler, include_extras=True)
        reply = None if hints["return"] is type(None) else TypeAdapter(hints["return"])
        declared = Endpoint(
            method, path, auth, status if reply else 204, handler, hints.get("body"), reply
        )
        ENDPOINTS.append(declared)

        def view(**arguments: Any) -> Response:
            arguments["caller"] = _authenticate(auth)
            if declared.body:
                arguments["body"] = json_body(declared.body)
            result = handler(**arguments)
            db().commit()
            content = reply.dump_json(result, exclude_none=True) if reply else b""
            return Response(content, declared.status, mimetype="application/json")

        blueprint.add_url_rule(path, handler.__name__, view, methods=[method])
        return handler

    return register


def _authenticate(auth: Auth) -> Resource | TokenContext | None:
    sent = read_authorization(request.headers.get("Authorization"))
    if auth is Auth.BOOTSTRAP:
        return _validate_bootstrap_token(sent.token or "" if sent and sent.type == "bearer" else "")
    if sent and sent.type == "basic":
        resource = authenticate_resource(db(), sent.username or "", sent.password or "")
    elif auth is Auth.ANYONE:
        return None
    else:
        resource = None
    if resource is None:
        raise UnknownResource(sent.username or "" if sent else "")
    return resource


def _validate_bootstrap_token(token: str) -> TokenContext:
    kinds = {TokenKind.BOOTSTRAP}
    context, validity = validate_with_recheck(node(), db(), token, kinds, CONFIRMED_WITHIN)
    if context is None:
        raise InvalidToken("The bearer token is missing or unknown.")
    access_log.identify(connection_id=context.connection_id)
    if validity is Validity.INVALID:
        raise InvalidToken(why_invalid(context, now()))
    if validity is Validity.UNCONFIRMED:
        raise Unconfirmed(context.agent_id)
    return context
