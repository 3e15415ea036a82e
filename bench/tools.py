"""One MCP server with and without the guard, and the demo's in a process of its own."""

from mcp.server.mcpserver import MCPServer

from authsrv.guard import Config, Guard


async def ping() -> str:
    return "pong"


def bare():
    mcp = MCPServer("Bare", log_level="WARNING")
    mcp.tool()(ping)
    return mcp.streamable_http_app(stateless_http=True, json_response=True)


def guarded():
    mcp = MCPServer("Guarded", log_level="WARNING")
    guard = Guard(mcp, rate_limit="1000000/minute")
    mcp.tool()(guard.read()(ping))
    return guard.app()


def paper_trading():
    from authsrv.demo.server import create_app

    return create_app(Config())
