from pathlib import Path

import pytest

from tests.guard.hosts import as_toml
from tests.support.checks import check, failures
from tests.support.marks import both_databases, sqlite_only
from tests.support.programs import free_port
from tests.support.upstream import listing, listing_on_stdio, tool

pytestmark = sqlite_only

TOOLS = [tool("look", "account"), tool("tip", "to", "usd")]
SECRET = {"Gateway-Secret": "hunter2"}
READ, TIP = {"rule": "read"}, {"rule": "write", "summary": "Tip {to}", "amount": "usd"}


@pytest.fixture(scope="module")
def upstream():
    with listing(TOOLS, needs=SECRET) as url:
        yield url


@pytest.fixture
def environment(make_site, upstream, tmp_path, monkeypatch):
    """That of an authsrv which is serving the sound gateway file `a`."""
    monkeypatch.chdir(tmp_path)
    save("a", upstream)
    return make_site(resource=None, listen=True, gateways=[Path("a")]).environment


def save(name, upstream, **settings):
    usual = {"upstream": upstream, "headers": SECRET, "tools": {"look": READ, "tip": TIP}}
    if name != "a":
        usual["resource"] = f"https://mcp.example.com/{name}/mcp"
    Path(name).write_text(as_toml(usual | settings))
    return f"--gateway={name}"


@both_databases
def test_a_sound_gateway_passes(environment):
    results = check(environment, "--gateway=a")
    resource = f"{environment['AUTHSRV_ISSUER']}/mcp"
    assert [*results][-4:] == ["a upstream", "a rules", "a bypass", resource]
    assert failures(results) == {}


def test_it_names_tools_that_have_no_rule_and_rules_that_miss(environment, upstream):
    misspelt = {"lok": READ, "tip": TIP | {"summary": "Tip {who}", "amount": "dollars"}}
    results = check(
        environment,
        save("hiding", upstream, tools={"tip": TIP}, arguments={"account": "agent_id"}),
        save("unpriced", upstream, tools={"look": READ, "tip": {"rule": "write"}}),
        save("typos", upstream, tools=misspelt, arguments={"acount": "agent_id"}),
    )
    hidden = "Tools that have no rule, and so are hidden: look."
    assert results["hiding rules"]["detail"] == hidden
    assert results["unpriced rules"]["detail"] == "Writes that have no price, and so no limit: tip."
    assert failures(results) == {
        "typos rules": "Rules that have no tool: lok. Arguments that the rule's tool does not take:"
        f" dollars in tip, who in tip. [arguments] that no tool takes: acount. {hidden}"
    }


def test_after_an_upgrade_it_says_what_is_new_gone_changed_or_no_longer_fits(environment):
    Path("f.py").write_text("def price(symbol, qty, **others): ...")
    nested = tool("send")
    nested["inputSchema"] |= {
        "properties": {"order": {"anyOf": [{"$ref": "#/$defs/Order"}, {"type": "null"}]}},
        "$defs": {"Order": {"properties": {"usd": {"type": "number"}, "to": {}}}},
    }
    before = [tool("buy", "symbol", "qty", "account"), tool("look", "account"), tool("old"), nested]
    before += [tool("swap", "size"), tool("preview", "size"), tool("left_out")]
    settings = {
        "code": "f.py",
        "headers": {},
        "arguments": {"account": "agent_id"},
        "surveyed": {one["name"]: [*one["inputSchema"]["properties"]] for one in before},
        "tools": dict.fromkeys(["look", "old", "preview"], READ)
        | {
            "buy": {"rule": "write", "describe": "price"},
            "send": {"rule": "write", "amount": "order.usd", "summary": "Pay {order.to}"},
            "swap": {"rule": "write", "quote": "preview"},
        },
    }
    with listing(before) as url:
        assert failures(check(environment, save("b", url, **settings))) == {}

    nested["inputSchema"]["$defs"]["Order"]["properties"] = {"cents": {}, "to": {}}
    preview = tool("preview", "size", "pair")
    preview["inputSchema"]["required"] = ["pair"]
    after = [tool("buy", "symbol", "quantity", "account_id"), tool("withdraw"), nested, preview]
    after += [tool("look", "account", annotations={"readOnlyHint": False})]
    with listing([*after, tool("swap", "size"), tool("left_out")]) as url:
        detail = failures(check(environment, save("b", url, **settings)))["b rules"]
    assert detail.removesuffix(".").split(". ") == [
        "Rules that have no tool: old",
        "Arguments that the rule's tool does not take: order.usd in send",
        "Parameters of a function that its tool does not take: qty of price() in buy",
        "Arguments that a quote needs, and its write does not take: pair of preview in swap",
        "[arguments] that a tool no longer takes: account in buy",
        "New arguments that the write's price ignores: account_id in buy, quantity in buy",
        "New tools: withdraw",
        "Changed tools: buy (+account_id +quantity -account -qty), preview (+pair)",
        "Tools that have no rule, and so are hidden: left_out, withdraw",
        "Reads that the server says are not read-only: look",
    ]


def test_it_tries_each_agents_command_and_says_why_an_agent_is_refused(
    make_site, upstream, tmp_path
):
    site, file = make_site(resource=upstream), tmp_path / "broker.toml"
    site.list_agents({"sold": "bob@example.com"})
    agents = {
        name: {"owner": "ada@example.com", "env": {"BROKER_KEY": f"hunter2-is-{key}"}}
        for name, key in {"kept": "right", "sold": "wrong"}.items()
    }
    command = listing_on_stdio(tmp_path, TOOLS)
    file.write_text(as_toml({"command": command, "agents": agents, "tools": {"tip": TIP}}))
    results = check(site.environment, f"--gateway={file}")
    failed = {name.removeprefix(f"{file} "): why for name, why in failures(results).items()}
    assert "It belongs to email:bob@example.com, not to ada@example.com" in failed["sold"]
    assert "The broker refused [hidden]" in failed["sold upstream"]
    assert all(results[f"{file} {name}"]["ok"] for name in ("kept", "kept upstream", "rules"))
    assert len(site.records("user", "list")) == 1

    shared = {"command": command, "multi_tenant": True, "arguments": {"account": "agent_id"}}
    file.write_text(as_toml(shared | {"tools": {"look": READ, "tip": TIP}}))
    failed = failures(check(site.environment, f"--gateway={file}"))
    assert failed[f"{file} rules"] == "Writes that take no argument which says who is calling: tip."


def test_it_points_out_secret_arguments_that_nothing_fills(environment):
    tip = tool("tip", "to", "usd", "apiKey", "password", "secret")
    tip["inputSchema"]["required"] = ["apiKey"]
    handled = {"arguments": {"apiKey": {"value": "hunter2"}}, "shown_arguments": ["secret"]}
    with listing([TOOLS[0], tip], needs=SECRET) as url:
        results = check(environment, save("b", url), save("c", url, **handled))
    assert [*failures(results)] == ["b rules"]
    assert "does not fill: apiKey in tip" in results["b rules"]["detail"]
    assert "send these: apiKey, password, secret. " in results["b secrets"]["detail"]
    assert "send these: password. " in results["c secrets"]["detail"]


def test_a_definition_that_is_named_like_a_secret_is_no_argument(environment):
    tip = tool("tip", "to", "usd")
    tip["inputSchema"]["$defs"] = {"ApiKey": {"type": "string"}}
    with listing([TOOLS[0], tip], needs=SECRET) as url:
        assert "b secrets" not in check(environment, save("b", url))


def test_a_path_is_followed_past_a_key_that_may_have_any_name(environment):
    tip, leg = tool("tip"), {"properties": {"usd": {}}}
    tip["inputSchema"]["properties"] = {"legs": {"additionalProperties": leg}}
    rules = {"tip": {"rule": "write", "amount": "legs.eth.usd", "summary": "Tip {legs.eth.ust}"}}
    with listing([tip], needs=SECRET) as url:
        failed = failures(check(environment, save("b", url, tools=rules)))
    assert failed["b rules"].endswith("not take: legs.eth.ust in tip.")


def test_a_payees_path_is_followed_through_lists_and_alternatives(environment):
    item = {"type": "object", "properties": {"address": {}}}
    schemas = {
        "either": {"anyOf": [{"type": "array", "items": {"type": "string"}}, item]},
        "untyped": {"items": {"properties": {"adress": {}}}},
        "both": {"type": ["array", "object"], "properties": {"name": {}}},
    }
    tools = [tool(name) for name in schemas]
    for each in tools:
        each["inputSchema"]["properties"] = {"to": schemas[each["name"]]}
    rules = {name: {"rule": "write", "amount": 1, "payee": "to.address"} for name in schemas}
    with listing(tools, needs=SECRET) as url:
        failed = failures(check(environment, save("b", url, tools=rules)))
    assert failed["b rules"].endswith("not take: to.address in both, to.address in untyped.")


def test_a_header_that_only_a_caller_has_is_no_failure(environment, upstream):
    Path("f.py").write_text("def vault(caller): ...")
    from_code = {"code": "f.py", "headers": {"Gateway-Secret": {"code": "vault"}}}
    results = check(environment, save("b", upstream, **from_code))
    assert failures(results) == {}
    assert "could not be checked" in results["b upstream"]["detail"]


def test_it_says_when_an_upstream_answers_without_the_header(environment):
    with listing(TOOLS) as url:
        results = check(environment, save("ignored", url), save("loopback", url, headers={}))
    assert [*failures(results)] == ["ignored bypass"]
    for name in "ignored bypass", "loopback bypass":
        assert "answers without a header from the gateway" in results[name]["detail"]


def test_each_faulty_gateway_is_reported_with_its_cause(environment, upstream):
    failed = failures(
        check(
            environment,
            "--gateway=missing",
            save("scope", upstream, tools={"look": READ | {"scope": "nope"}}),
            save("down", f"http://127.0.0.1:{free_port()}/mcp"),
            save("secret", upstream, headers={"Gateway-Secret": "old"}),
            save("path", f"{upstream}x"),
            save("slash", f"{upstream}/"),
        )
    )
    causes = {
        "missing": "No such file",
        "scope": "tools.look",
        "down upstream": "cannot be reached",
        "secret upstream": "HTTP 401",
        "path upstream": "HTTP 404",
        "slash upstream": f"redirects to {upstream}. Use that URL",
    }
    assert [*failed] == [*causes]
    assert all(cause in failed[name] for name, cause in causes.items()), failed


def test_it_finds_paths_that_collide(environment, upstream):
    twin = save("twin", upstream, resource=f"{environment['AUTHSRV_ISSUER']}/mcp2")
    login = save("login", upstream, resource=f"{environment['AUTHSRV_ISSUER']}/login")
    assert "twin serves" in failures(check(environment, "--gateway=a", twin))["twin"]
    assert "authsrv serves /login" in failures(check(environment, login))["login"]


def test_checking_a_gateway_leaves_an_empty_database_empty(upstream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        results = check({}, save("a", upstream))
        assert "empty" in results["database"]["detail"]
        assert results["a rules"]["ok"]


def test_it_names_a_payees_path_that_the_tool_does_not_take(environment):
    batch = tool("pay")
    batch["inputSchema"]["properties"]["items"] = {
        "type": "array",
        "items": TOOLS[1]["inputSchema"],
    }
    rule = {"rule": "write", "payee": ["{items.to} on {items.chain}", "from"]}
    with listing([batch]) as url:
        results = check(environment, save("paying", url, tools={"pay": rule}))
    assert "does not take: from in pay, items.chain in pay." in failures(results)["paying rules"]


def test_only_a_payees_path_may_pass_through_a_list(environment):
    batch = tool("send")
    batch["inputSchema"]["properties"]["legs"] = {
        "type": "array",
        "items": {"properties": {"usd": {}, "to": {}}},
    }
    tools = {"send": {"rule": "write", "amount": "legs.usd", "payee": "legs.to"}}
    with listing([batch]) as url:
        failed = failures(check(environment, save("b", url, headers={}, tools=tools)))
    assert failed == {"b rules": "Arguments that the rule's tool does not take: legs.usd in send."}


def test_a_secret_that_is_required_but_not_described_is_named(environment):
    look = tool("look", "account")
    look["inputSchema"]["required"] = ["apiKey"]
    with listing([look]) as url:
        failed = failures(check(environment, save("b", url, headers={}, tools={"look": READ})))
    assert "apiKey in look" in failed["b rules"]
