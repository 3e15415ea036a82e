"""Asks an upstream what it offers, for `authsrv gateway init` and `authsrv check`."""

import asyncio
from collections.abc import Collection

from authsrv.core.errors import RequestError
from authsrv.core.logs import collect_warnings
from authsrv.core.text import one_line
from authsrv.gateway.upstream import HttpUpstream
from authsrv.guard import refusals
from authsrv.guard.exact_json import Json, as_object
from authsrv.guard.http.own_session import own_session
from authsrv.guard.offerings import list_all

SECONDS = 15

_NO_SUCH_METHOD = -32601


def read_lists(
    url: str, headers: dict[str, str], methods: Collection[str]
) -> dict[str, list[Json]]:
    """Return the entries of each list, by its method. Raise `RequestError` with the cause."""
    upstream = HttpUpstream(url, headers, timeout=None)
    with collect_warnings() as warnings:  # the relay tells only the log why an upstream failed
        try:
            return asyncio.run(asyncio.wait_for(_read_lists(upstream, methods), SECONDS))
        except TimeoutError:
            cause = f"{upstream.name} did not answer within {SECONDS} seconds."
        except (refusals.Refusal, refusals.RpcError) as error:
            cause = warnings[0].getMessage() if warnings else f"{upstream.name} refused: {error}"
    raise RequestError(one_line(cause)[:300])


def arguments_of(tool: Json) -> list[str]:
    return list(as_object(as_object(tool.get("inputSchema")).get("properties")))


async def _read_lists(upstream: HttpUpstream, methods: Collection[str]) -> dict[str, list[Json]]:
    lists = {}
    async with upstream.running(), own_session(upstream) as session:
        for method in methods:
            try:
                lists[method] = await list_all(session, method)
            except refusals.RpcError as error:
                if error.error.get("code") != _NO_SUCH_METHOD:
                    raise
                lists[method] = []
    return lists
