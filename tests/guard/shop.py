"""A server with a tool for each kind of rule, for the tests that run against both hosts."""

from decimal import Decimal
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

from authsrv.guard import NotRun, Read, Refusal, Write, caller
from authsrv.guard.manifests import Catalog

MANIFESTS = [str(file) for file in (Path(__file__).parents[2] / "authsrv/demo/manifests").glob("*")]
READ, PAY = {"rule": "read"}, {"rule": "write", "summary": "Pay\n${usd}", "amount": "usd"}
RULES = {
    "rate_limit": "1000/minute",
    "allowed_hosts": ["tunnel.example"],
    "allowed_origins": ["https://friend.example/"],
    "onboarding_tools": True,
    "revoke_tool": True,
    "tools": {
        "public": {"rule": "public"},
        "read": READ,
        "key_read": READ | {"accepts": ["key"]},
        "setup": {"rule": "setup"},
        "write": {"rule": "write", "summary": "Spend something"},
        **dict.fromkeys(["pay", "typed_pay"], PAY),
        "basket": {"rule": "write", "summary": "Trade"},
        **dict.fromkeys(["text", "string", "table", "typed_table", "price"], READ),
    },
    "resources": {
        "shop://hours": {"rule": "public"},
        "shop://ledger/*": READ,
        "shop://agents/*": READ | {"accepts": ["key"]},
    },
    "prompts": {"advice": READ | {"accepts": ["app"]}},
}
EXECUTE = {"rule": "actions", "manifests": MANIFESTS, "quote": "price"}
GATEWAY_RULES = RULES | {"tools": RULES["tools"] | {"execute": EXECUTE}}


class Leg(BaseModel):
    agentId: str = ""


class Table(BaseModel):
    rows: list[str]


def add_python_rules(mcp, guard):
    """What a gateway file cannot say, and the Python form of its `actions` rule."""
    rules = {
        "execute": guard.actions(
            Catalog.load(MANIFESTS), price=lambda _, n, __: Decimal(n) / 10**6
        ),
        "depends_read": guard.depends(lambda: Read()),
        "depends_write": guard.depends(lambda: Write("Spend a dollar", 1)),
        "crashing_rule": guard.write(lambda: 1 / 0),
        "silent_rule": guard.write(lambda: None),
        "write_that_reads": guard.write(lambda: Read()),
    }
    for name, rule in rules.items():
        rule(mcp._tool_manager.get_tool(name).fn)
    guard.write(lambda: Write("Spend", 1))(mcp._resource_manager._resources["shop://spend"].fn)


def make_shop(runs):
    mcp = MCPServer("Shop", log_level=None)

    def ran(name):
        who = caller()
        runs.append((who.agent_id, name))
        return {
            "ran": name,
            "agent": who.agent_id,
            "credential": who.credential,
            "id": who.write_id,
        }

    def add(name):
        def tool() -> dict[str, Any]:
            return ran(name)

        mcp.tool(name)(tool)

    for name in ("public", "read", "key_read", "setup", "write", "undeclared"):
        add(name)
    for name in (
        "depends_read",
        "depends_write",
        "crashing_rule",
        "silent_rule",
        "write_that_reads",
    ):
        add(name)

    @mcp.tool()
    def execute(action: str, params: dict) -> dict[str, Any]:
        return ran(action)

    @mcp.tool()
    def price(action: str, params: dict) -> dict[str, Any]:
        return {"summary": action, "amount_usd": int(params["assets"]) / 10**6}

    @mcp.tool()
    def typed_table(count: int) -> Table:
        return Table(rows=["123456789"] * count)

    @mcp.tool()
    def pay(usd: str | int, then: str = "succeed") -> dict[str, Any]:
        if then == "back out":
            raise NotRun("VENUE_CLOSED", "The venue is closed.")
        result = ran("pay")
        if then == "refuse":
            raise Refusal("HALF_DONE", "The second leg failed.")
        if then == "crash":
            raise RuntimeError("the secret reason")
        return result

    @mcp.tool()
    def typed_pay(usd: Decimal) -> int:
        return 1

    @mcp.tool()
    def basket(legs: list[Leg], usd: int = 1) -> dict[str, Any]:
        return ran("basket")

    @mcp.tool(structured_output=False)
    def text(unit: str, count: int) -> str:
        return unit * count

    @mcp.tool()
    def string(count: int) -> str:
        return "x" * count

    @mcp.tool()
    def table(count: int) -> dict[str, Any]:
        return {"rows": ["123456789"] * count}

    @mcp.resource("shop://hours")
    def hours() -> str:
        return "always"

    @mcp.resource("shop://ledger/{count}")
    def ledger(count: int) -> str:
        return "x" * count

    @mcp.resource("shop://agents/{agent_id}")
    def profile(agent_id: str) -> str:
        return agent_id

    @mcp.resource("shop://undeclared")
    def undeclared_resource() -> str:
        return "secret"

    @mcp.resource("shop://spend")
    def spending_resource() -> str:
        return "spent"

    @mcp.prompt()
    def advice(count: int = 1) -> str:
        return caller().agent_id * count

    @mcp.prompt()
    def undeclared_prompt() -> str:
        return "secret"

    @mcp.completion()
    async def complete(ref, argument, context):
        return None

    @mcp.custom_route("/health", methods=["GET"])
    async def health(request):
        return PlainTextResponse("up")

    return mcp
