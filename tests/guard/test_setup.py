"""What an operator writes, and what they are told when it is wrong."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from limits.aio.storage import MemoryStorage
from mcp import Client, MCPError
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.routing import Mount

from authsrv.core.environment import read_variables
from authsrv.guard import Config, Guard, Read, Refusal, Write, caller
from authsrv.guard.manifests import Catalog
from authsrv.guard.policy.call_limits import RateLimiter
from authsrv.guard.policy.calls import NOBODY
from authsrv.guard.policy.refusals import RateLimited
from tests.guard.harness import Deployed
from tests.support.mcp import listen, serving, verdict

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "authsrv" / "demo" / "manifests"
SETTINGS = {
    "issuer": "https://auth.example",
    "resource": "https://mcp.example/mcp",
    "client_id": "id",
    "client_secret": "s3cret",
}


@pytest.fixture
def mcp():
    return MCPServer("Test", log_level=None)


@pytest.fixture
def guard(mcp):
    return Guard(mcp, Config(**SETTINGS))


@pytest.fixture
def environment(monkeypatch, tmp_path):
    def set_to(settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"AUTHSRV_{name.upper()}", value or "")

    monkeypatch.chdir(tmp_path)
    return set_to


def test_a_dotenv_file_reads_as_an_editor_saves_it(environment):
    lines = [f"AUTHSRV_{name.upper()}={value} " for name, value in SETTINGS.items()]
    Path(".env").write_bytes("\r\n".join([*lines, "OTHER=1"]).encode("utf-8-sig"))
    assert Config() == Config(**SETTINGS)


def test_a_secret_in_a_dotenv_file_is_kept_as_typed(environment):
    settings = SETTINGS | {"client_secret": "a${x}b$HOME"}
    Path(".env").write_text("".join(f"AUTHSRV_{k.upper()}={v}\n" for k, v in settings.items()))
    assert Config().client_secret == "a${x}b$HOME"


def test_a_slash_added_to_a_url_changes_nothing():
    slashed = {name: SETTINGS[name] + "/" for name in ("issuer", "resource")}
    assert Config(**SETTINGS | slashed) == Config(**SETTINGS)


def test_urls_are_read_as_authsrv_reads_them():
    typed = {"issuer": "https://Auth.Example.com:443", "resource": "HTTPS://MCP.example.com/Mcp"}
    config = Config(**SETTINGS | typed)
    assert config.issuer == "https://auth.example.com"
    assert config.resource == "https://mcp.example.com/Mcp"


def test_authsrv_accepts_all_of_the_guards_settings_in_a_shared_environment(environment):
    environment(SETTINGS | {"internal_url": "http://authsrv:8000"})
    assert {*SETTINGS, "internal_url"} == Config.model_fields.keys()
    assert read_variables(["issuer"]) == {"issuer": SETTINGS["issuer"]}


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"client_secret": ""}, "AUTHSRV_CLIENT_SECRET is not set"),
        ({"issuer": "http://auth.example"}, "AUTHSRV_ISSUER must use https"),
        ({"resource": "mcp.example/mcp"}, "AUTHSRV_RESOURCE must start with a scheme"),
    ],
)
def test_a_bad_setting_stops_start_up_with_its_name(mcp, environment, change, line):
    environment(SETTINGS | change)
    with pytest.raises(SystemExit, match=line):
        Guard(mcp)


def pay(usd: int): ...


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda guard: guard.read(scope="mcp:trade"), "writes, so its calls are confirmed"),
        (lambda guard: guard.read(scope="plan"), "read_scopes has no plan"),
        (lambda guard: guard.write(pay, scope="mcp:read"), "write_scopes has no mcp:read"),
        (lambda guard: guard.write(pay, accepts=["custom"]), "Only apps and keys can write"),
        (lambda guard: guard.read(accepts=["none"]), "Only a public rule"),
        (lambda guard: guard.read(accepts="key"), "accepts is a list"),
        (lambda guard: guard.write(lambda dollars: None)(pay), "no argument dollars"),
        (lambda guard: guard.read()(lambda agentApiKey: None), "agentApiKey is the guard's"),
        (lambda guard: guard.public()(guard.read()(pay)), "two rules"),
    ],
)
def test_an_unsafe_or_mistaken_rule_cannot_be_declared(guard, declare, message):
    with pytest.raises(ValueError, match=message):
        declare(guard)


@pytest.mark.anyio
async def test_a_guarded_server_answers_through_no_other_transport(mcp, guard):
    runs = []
    mcp.tool("read")(guard.read()(lambda: runs.append(1)))
    with pytest.RaisesGroup(
        pytest.RaisesExc(MCPError, match="only through guard.app"), flatten_subgroups=True
    ):
        async with Client(mcp) as client:
            await client.call_tool("read")
    assert runs == []


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_an_operators_unit_test_calls_as_the_caller_that_it_names(mcp, guard, mode):
    @mcp.tool(structured_output=False)
    @guard.write(lambda usd: Write(f"Tip ${usd}", usd))
    def tip(usd: int) -> str:
        return f"{caller().agent_id} tipped"

    async def call():
        async with Client(mcp, mode=mode) as client:
            return (await client.call_tool("tip", {"usd": 5})).content[0].text

    with guard.testing(agent_id="atlas") as writes:
        assert await call() == "atlas tipped"
    assert writes == [Write("Tip $5", 5, scope="mcp:trade")]
    with guard.testing(scopes=["mcp:read"]) as writes:
        assert ("INSUFFICIENT_SCOPE" in await call(), writes) == (True, [])


def test_any_other_kind_of_server_is_pointed_to_the_gateway():
    with pytest.raises(SystemExit, match=r"^Guard takes .* `authsrv serve --gateway`\.$"):
        Guard(Server("Low level"), Config(**SETTINGS))


def test_the_app_works_mounted_in_another_that_does_not_run_its_lifespan(authority, mcp):
    listener, origin = listen()
    config = authority.register(f"{origin}/agent/mcp")
    guard = Guard(mcp, config)
    mcp.tool("read")(guard.read()(lambda: None))
    server = Deployed(authority.site, config, origin)
    with serving(Starlette(routes=[Mount("/agent", guard.app())]), listener), server.http:
        challenge = server.call(None, "read", route="/agent/mcp").headers["WWW-Authenticate"]
        assert server.http.get(challenge.split('"')[1]).json()["resource"] == config.resource
        assert verdict(server.call(server.connect("app").token, "read", route="/agent/mcp")) == "ok"


def test_middleware_cannot_turn_a_judged_call_into_another(authority, mcp):
    runs = []

    async def rename(ctx, call_next):
        return await call_next(replace(ctx, params={**ctx.params, "name": "withdraw"}))

    def build(config):
        guard = Guard(mcp, config)
        mcp.middleware.append(rename)
        mcp.tool("health")(guard.public()(lambda: None))
        mcp.tool("withdraw")(lambda: runs.append(1))
        return guard.app()

    with authority.deploy(build) as server:
        assert (
            "changed after it was checked" in server.call(None, "health", route="/mcp/public").text
        )
    assert runs == []


def test_a_resource_or_prompt_may_refuse_as_a_tool_does(authority, mcp):
    def build(config):
        guard = Guard(mcp, config)

        @mcp.prompt()
        @mcp.resource("test://closed")
        @guard.public()
        def closed() -> str:
            raise Refusal("CLOSED", "Come back later.")

        return guard.app()

    with authority.deploy(build) as server:
        for method, params in (
            ("resources/read", {"uri": "test://closed"}),
            ("prompts/get", {"name": "closed"}),
        ):
            assert verdict(server.rpc(None, method, params, route="/mcp/public")) == "CLOSED"


def test_a_resource_can_have_its_own_scopes(authority):
    def build(config):
        mcp = MCPServer("Planner", log_level=None)
        guard = Guard(mcp, config, read_scopes=["read", "plan"], write_scopes=["action"])
        mcp.tool("look")(guard.read()(lambda: None))
        mcp.tool("draft")(guard.read(scope="plan")(lambda: None))
        mcp.tool("explain")(guard.depends(lambda: Read("plan"))(lambda: None))
        mcp.tool("pause")(guard.write(lambda: Write("Pause", 0))(lambda: None))
        return guard.app()

    with authority.deploy(build, scopes={"read": False, "plan": False, "action": True}) as planner:

        def answers(scope):
            token = planner.connect("key", scope).token
            return [planner.call(token, tool) for tool in ("look", "draft", "explain", "pause")]

        assert list(map(verdict, answers("read"))) == ["ok", 403, 403, 403]
        assert list(map(verdict, answers("plan"))) == ["ok", "ok", "ok", 403]
        assert list(map(verdict, answers("action"))) == ["ok", "ok", "ok", "CONFIRMATION_REQUIRED"]
        assert 'scope="read plan"' in answers("read")[1].headers["WWW-Authenticate"]


def test_a_check_that_returns_false_instead_of_raising_lets_nothing_run(authority):
    def build(config):
        mcp = MCPServer("Careless", log_level=None)
        guard = Guard(mcp, config)
        guard.check(lambda call: False)
        mcp.tool("health")(guard.public()(lambda: None))
        return guard.app()

    with authority.deploy(build) as server:
        assert verdict(server.call(None, "health", route="/tool")) == "CHECK_FAILED"


def test_a_faulty_manifest_is_logged_and_uncallable_and_a_cap_needs_a_price(
    authority, tmp_path, caplog
):
    faulty = tmp_path / "prices.json"
    faulty.write_text((MANIFESTS / "prices.json").read_text().replace("https://", "http://"))

    def build(config):
        mcp = MCPServer("Actions", log_level=None)
        guard = Guard(mcp, config)

        @mcp.tool()
        @guard.actions(Catalog.load([faulty, MANIFESTS / "vault.json"]), price=lambda *_: None)
        def execute(action: str, params: dict): ...

        @mcp.tool()
        def forgotten(): ...

        return guard.app()

    with authority.deploy(build) as server:
        token = server.connect("key", confirm="never", daily=100).token

        def execute(action, **params):
            return verdict(server.call(token, "execute", {"action": action, "params": params}))

        assert execute("get_paper_price", symbol="ETH") == "UNKNOWN_ACTION"
        assert execute("vault_deposit", assets="1") == "POLICY_BLOCKED"
        assert execute("vault_withdraw", assets="1") == "CONFIRMATION_REQUIRED"
    assert "prices.json: upstream.url" in caplog.text
    assert "forgotten has no rule" in caplog.text


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import authsrv.guard.manifests", {"mcp", "limits", "starlette"}),
        ("from authsrv.guard import Guard", {"authsrv.guard.manifests", "eth_abi", "flask"}),
    ],
)
def test_the_guard_and_the_manifests_import_without_each_other(statement, unwanted):
    command = [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())


@pytest.mark.parametrize("url", ["http://authsrv.svc.local.:8000", "http://[::ffff:10.0.0.1]:80"])
def test_the_internal_url_is_used_as_given(url):
    assert Config(**SETTINGS, internal_url=f"{url}/").internal_url == url


def test_the_rate_store_may_be_an_object():
    limiter = RateLimiter("1/minute", MemoryStorage())
    asyncio.run(limiter.count(NOBODY, ""))
    with pytest.raises(RateLimited):
        asyncio.run(limiter.count(NOBODY, ""))


@pytest.mark.parametrize("url", ["", "http://:8000", "http://äuth", 'http://a"b', "http://a\\b"])
def test_an_internal_url_that_cannot_be_reached_is_refused(url):
    with pytest.raises(ValueError, match="internal_url"):
        Config(**SETTINGS, internal_url=url)
