"""Declaring an endpoint once, for both its route and its place in the OpenAPI document."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar, cast, get_type_hints

from flask import Response, request
from flask.typing import ResponseReturnValue
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from werkzeug.routing import PathConverter

from authsrv.core.bodies import Body
from authsrv.core.errors import RequestError, refusing_invalid
from authsrv.core.events import as_operator
from authsrv.core.secrets import basic_credentials
from authsrv.domain.connections import validation
from authsrv.domain.connections.introspection import CONFIRMED_WITHIN, SECRETS, authenticate
from authsrv.domain.connections.models import TokenKind
from authsrv.domain.keys.bootstrap import InvalidBootstrapToken
from authsrv.domain.operator import admin_tokens
from authsrv.domain.operator.admin_tokens import Access, AdminToken
from authsrv.domain.ownership.recheck import rechecked
from authsrv.domain.resource_calls import call_with
from authsrv.domain.resources.resources import Secrets
from authsrv.guard.protocol.decisions import Error
from authsrv.guard.protocol.oauth import bearer_token
from authsrv.web import access_log
from authsrv.web.api import idempotency
from authsrv.web.context import MachineBlueprint, db, node, now, requester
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
    ADMIN = "admin"  # a read-only token is enough for a GET
    LOGIN = "login"  # an admin token that was made with --login
    ANYONE = "anyone"  # none, but a resource may send its own


@dataclass(frozen=True)
class Endpoint:
    name: str  # its `operationId`
    method: str
    path: str
    auth: Auth
    status: int
    summary: str | None
    body: type[BaseModel] | None
    query: type[BaseModel] | None
    reply: TypeAdapter[Any] | None
    headers: tuple[str, ...]  # the optional ones that it reads


ENDPOINTS: list[Endpoint] = []


def endpoint(
    method: str, path: str, auth: Auth, status: int = 200, headers: tuple[str, ...] = ()
) -> Callable[[Handler], Handler]:
    """Route to a handler. Its name, types and docstring go into the OpenAPI document.

    It gets the path's parameters, and whichever of `query`, `body`, `node`, `db`, `now`, `caller`,
    `resource_id` and `requester` it names, so a domain function needs no view.
    A GET may return a `Response`, to stream a JSON object that is too large to hold.
    """
    is_admin = auth is Auth.ADMIN
    if is_admin and method == "POST":
        headers += (idempotency.HEADER,)

    def register(handler: Handler) -> Handler:
        name = f"admin_{handler.__name__}" if is_admin else handler.__name__
        hints = get_type_hints(handler, include_extras=True)
        streams = hints["return"] is Response
        returns = dict[str, Any] if streams else hints["return"]
        reply = None if returns is type(None) else TypeAdapter(returns)
        code = status if reply else 204
        models = hints.get("body"), hints.get("query"), reply
        ENDPOINTS.append(
            Endpoint(name, method, path, auth, code, handler.__doc__, *models, headers)
        )

        def view(**arguments: Any) -> ResponseReturnValue:
            caller = _authenticate(auth)
            for part, read in (("query", _read_query), ("body", json_body)):
                if part in hints:
                    arguments[part] = read(hints[part])
                elif is_admin:  # a filter that does not exist must not seem to have worked
                    read(Body)
            arguments |= {"node": node(), "db": db(), "now": now(), "requester": requester()}
            arguments |= {"caller": caller, "resource_id": getattr(caller, "resource_id", None)}
            if streams:
                return cast("Response", call_with(handler, arguments))

            def run() -> bytes:
                with as_operator(caller.name) if isinstance(caller, AdminToken) else nullcontext():
                    result = call_with(handler, arguments)
                return reply.dump_json(result, exclude_none=not is_admin) if reply else b""

            if idempotency.HEADER in headers and idempotency.HEADER in request.headers:
                return idempotency.answer_once(code, run)
            content = run()
            db().commit()
            return Response(content, code, mimetype="application/json")

        blueprint.add_url_rule(path, name, view, methods=[method])
        return handler

    return register


def _read_query(model: type[BaseModel]) -> BaseModel:
    for name, values in request.args.lists():
        if len(values) > 1:
            raise RequestError(f"{name[:60]}: Send it once.")
    with refusing_invalid():
        return model.model_validate(request.args.to_dict())


def _authenticate(auth: Auth) -> Secrets | validation.TokenContext | AdminToken | None:
    header = request.headers.get("Authorization", "")
    if auth is Auth.BOOTSTRAP:
        return _validate_bootstrap_token(bearer_token(header))
    if auth in (Auth.ADMIN, Auth.LOGIN):
        by_method = Access.READ if request.method in ("GET", "HEAD") else Access.WRITE
        needed = Access.LOGIN if auth is Auth.LOGIN else by_method
        token = admin_tokens.use_token(db(), bearer_token(header), needed, now())
        access_log.line().ids.update(admin_token=token.name)
        return token
    if (basic := basic_credentials(header)) is None and auth is Auth.ANYONE:
        return None
    resource_id, secret = basic or ("", "")
    return authenticate(resource_id, secret, basic and SECRETS.find(db(), resource_id), now())


def _validate_bootstrap_token(token: str) -> validation.TokenContext:
    context = rechecked(node(), db(), validation.find_token(db(), token), CONFIRMED_WITHIN)
    if context is None:
        raise InvalidBootstrapToken(cause="The bearer token is missing or unknown.")
    access_log.line().ids.update(connection_id=context.connection_id)
    if not validation.is_valid(context, {TokenKind.BOOTSTRAP}, context.resource_id, now()):
        raise InvalidBootstrapToken(cause=validation.why_invalid(context, now()))
    validation.require_owner(node(), context, CONFIRMED_WITHIN, now())
    return context


class _Schemas(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        """Replies omit only None, so mark a reply field with any other default as required."""
        always = self.mode == "serialization" and field["schema"].get("default") is not None
        return always or super().field_is_required(field, total)


@blueprint.get("/openapi.json")
def document() -> dict[str, Any]:
    models: list[tuple[str, JsonSchemaMode, TypeAdapter[Any]]] = [
        ("error", "serialization", TypeAdapter(Error))
    ]
    for one in ENDPOINTS:
        if one.body:
            models.append((one.name, "validation", TypeAdapter(one.body)))
        if one.reply:
            models.append((one.name, "serialization", one.reply))
    schemas, definitions = TypeAdapter.json_schemas(
        models, ref_template="#/components/schemas/{model}", schema_generator=_Schemas
    )
    content = {key: {"content": {"application/json": {"schema": s}}} for key, s in schemas.items()}

    paths: dict[str, dict[str, Any]] = {}
    for one in ENDPOINTS:
        path = re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", one.path)
        paths.setdefault(path, {})[one.method.lower()] = _operation(one, content)
    return {
        "openapi": "3.1.0",
        "info": {"title": "authsrv", "version": "1"},
        "servers": [{"url": node().url("/api/v1")}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "resource": {"type": "http", "scheme": "basic"},
                "bootstrap": {"type": "http", "scheme": "bearer"},
                "admin": {"type": "http", "scheme": "bearer"},
                "login": {"type": "http", "scheme": "bearer"},
            },
        },
    }


def _operation(one: Endpoint, content: dict[tuple[str, JsonSchemaMode], Any]) -> dict[str, Any]:
    anyone = one.auth is Auth.ANYONE
    security: list[Any] = [{}, {"resource": []}] if anyone else [{one.auth.value: []}]
    reply = content.get((one.name, "serialization"), {})
    operation: dict[str, Any] = {
        "operationId": one.name,
        "summary": one.summary,
        "security": security,
        "parameters": _parameters(one),
        "responses": {
            str(one.status): {"description": "Done.", **reply},
            "default": {"description": "Refused.", **content["error", "serialization"]},
        },
    }
    if one.body:
        operation["requestBody"] = {"required": True, **content[one.name, "validation"]}
    return operation


def _parameters(one: Endpoint) -> list[dict[str, Any]]:
    text = {"type": "string"}
    in_path = re.findall(r"(\w+)>", one.path)
    found = [{"name": name, "in": "path", "required": True, "schema": text} for name in in_path]
    query = one.query.model_json_schema()["properties"] if one.query else {}  # all are optional
    found += [{"name": n, "in": "query", "required": False, "schema": s} for n, s in query.items()]
    return found + [{"name": name, "in": "header", "schema": text} for name in one.headers]
