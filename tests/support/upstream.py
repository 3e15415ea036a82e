"""An MCP server that only lists things, for the commands that look at an upstream."""

from contextlib import contextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.support.mcp import listen, serving


def tool(name, *arguments, **more):
    schema = {"type": "object", "properties": {argument: {} for argument in arguments}}
    return {"name": name, "inputSchema": schema, **more}


@contextmanager
def listing(tools, *, needs=None, **others):
    """Yield its URL. It gives one entry a page, and a 401 without the headers that it `needs`."""
    lists = {"tools": tools, **others}

    async def reply(request):
        if any(request.headers.get(name) != value for name, value in (needs or {}).items()):
            return Response(status_code=401)
        message = await request.json()
        kind, at = message["method"].removesuffix("/list"), message.get("params", {}).get("cursor")
        answer = {"error": {"code": -32601, "message": "Method not found"}}
        if kind == "initialize":
            answer = {"result": {"protocolVersion": "2025-06-18", "capabilities": {}}}
        elif kind in lists:
            end = int(at or 0) + 1
            more = {"nextCursor": str(end)} if lists[kind][end:] else {}
            answer = {"result": {kind: lists[kind][end - 1 : end], **more}}
        return JSONResponse({"jsonrpc": "2.0", "id": message.get("id"), **answer})

    listener, origin = listen()
    with serving(Starlette(routes=[Route("/mcp", reply, methods=["POST"])]), listener):
        yield f"{origin}/mcp"
