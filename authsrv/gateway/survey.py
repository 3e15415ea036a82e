"""Asks an upstream what it offers, for `authsrv gateway init` and `authsrv check`."""

import asyncio
from collections.abc import Collection
from contextlib import aclosing
from urllib.parse import urljoin, urlsplit

from authsrv.core.errors import RequestError
from authsrv.core.logs import collect_warnings
from authsrv.core.text import one_line
from authsrv.gateway.backend import Backend
from authsrv.gateway.masking import is_named_as_secret
from authsrv.guard.http.own_session import own_session
from authsrv.guard.policy import refusals
from authsrv.guard.policy.arguments import declared_in
from authsrv.guard.policy.offerings import list_all
from authsrv.guard.protocol.exact_json import Json, as_object, objects_in

SECONDS = 15
TOOLS = "tools/list"


class Redirected(RequestError):
    """The upstream wants its URL with a final slash, or without one."""

    def __init__(self, url: str) -> None:
        super().__init__(f"The upstream redirects to {url.partition('?')[0]}. Use that URL.")
        self.url = url


class Unauthorized(RequestError):
    """The upstream answered 401 or 403."""


def read_lists(backend: Backend, methods: Collection[str]) -> dict[str, list[Json]]:
    """Return the entries of each list, by its method. Raise `RequestError` with the cause."""
    # A command may first download its server. Its own time-out says what it had printed.
    seconds = SECONDS if backend.account.upstream else SECONDS + (backend.timeout or 0)
    with collect_warnings() as warnings:  # the relay tells only the log why an upstream failed
        try:
            return asyncio.run(asyncio.wait_for(_read_lists(backend, methods), seconds))
        except TimeoutError:
            raise RequestError(
                f"{backend.name} did not answer within {seconds:g} seconds."
            ) from None
        except (refusals.Refusal, refusals.RpcError) as error:
            cause = warnings[0].getMessage() if warnings else f"{backend.name} refused: {error}"
            if isinstance(error, refusals.UpstreamRefused):
                if url := _slash_form(backend.account.upstream or "", error.location):
                    raise Redirected(url) from None
                if error.answered in (401, 403):
                    raise Unauthorized(one_line(cause)) from None
            raise RequestError(one_line(cause)[:2500]) from None


def schema_of(tool: Json) -> Json:
    return as_object(tool.get("inputSchema"))


def arguments_of(tool: Json) -> list[str]:
    return list(declared_in(schema_of(tool)))


def hint_of(tool: Json, name: str) -> object:
    return as_object(tool.get("annotations")).get(name)


def secret_arguments(schemas: object) -> list[tuple[str, Json]]:
    """Return the name and the schema of each argument that is named as a secret, at any depth."""
    declared = (pair for each in objects_in(schemas) for pair in declared_in(each).items())
    return [(name, as_object(schema)) for name, schema in declared if is_named_as_secret(name)]


async def _read_lists(backend: Backend, methods: Collection[str]) -> dict[str, list[Json]]:
    async with aclosing(backend.transport), own_session(backend) as session:
        return {method: await list_all(session, method) for method in methods}


def _slash_form(url: str, location: str) -> str | None:
    """Take only the path of a redirect, so that the headers can go to no other host."""
    ours = urlsplit(url)
    other = ours.path.removesuffix("/") if ours.path.endswith("/") else f"{ours.path}/"
    try:
        is_other = urlsplit(urljoin(url, location)).path == other
    except ValueError:
        return None
    return ours._replace(path=other).geturl() if is_other else None
