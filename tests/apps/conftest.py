"""`authsrv serve --gateway` in front of a small MCP server, with one app and its owner."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from mcp.server.mcpserver import Context, MCPServer

from tests.apps.home import Home
from tests.apps.model import Model
from tests.guard.hosts import as_toml
from tests.support.mcp import listen, serving

RULES = {
    "balance": {"rule": "read"},
    "quote": {"rule": "read"},
    "buy": {"rule": "write", "quote": "quote"},
}


@pytest.fixture
def upstream():
    """Its `calls` hold the tool, the arguments and the headers of each call that it has run."""
    mcp, calls = MCPServer("Paper", log_level=None), []

    def note(tool, context, **arguments):
        headers = context.request_context.request.headers
        calls.append(SimpleNamespace(tool=tool, arguments=arguments, headers=headers))

    @mcp.tool(structured_output=False)
    def balance(context: Context):
        note("balance", context)
        return "You have 100 dollars."

    @mcp.tool()
    def quote(usd: int, context: Context) -> dict[str, str]:
        note("quote", context, usd=usd)
        return {"summary": f"Buy {usd} dollars of ETH", "amount_usd": str(usd)}

    @mcp.tool(structured_output=False)
    def buy(usd: int, context: Context):
        note("buy", context, usd=usd)
        return f"Bought {usd} dollars of ETH."

    listener, origin = listen()
    with serving(mcp.streamable_http_app(), listener):
        yield SimpleNamespace(url=f"{origin}/mcp", calls=calls)


@pytest.fixture
def site(make_live_site, upstream, tmp_path):
    file = tmp_path / "gateway.toml"
    file.write_text(as_toml({"upstream": upstream.url, "tools": RULES}))
    return make_live_site(resource=None, gateways=[file])


@pytest.fixture
def model():
    stand_in, (listener, origin) = Model(), listen()
    stand_in.url = origin
    with serving(stand_in.app, listener):
        yield stand_in


@pytest.fixture
def app(driver, site, model, tmp_path_factory):
    """The app, with the server added. `app.meanwhile` runs one of its methods on a thread."""
    with ThreadPoolExecutor() as threads, Home(tmp_path_factory.mktemp("home")) as home:
        if driver.document:  # its real one is out of reach
            copy = home.write("client.json", json.dumps(driver.document))
            site.records("client", "add", "--document", copy)
        try:
            app = driver(home, f"{site.issuer}/mcp", model)
            app.meanwhile = threads.submit
            yield app
        finally:
            print(home.printed()[-5000:], site.log.read_text()[-5000:], sep="\n")
