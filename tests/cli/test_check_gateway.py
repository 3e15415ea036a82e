from pathlib import Path

import pytest

from tests.guard.hosts import as_toml
from tests.support.checks import check, failures
from tests.support.marks import sqlite_only
from tests.support.programs import free_port
from tests.support.upstream import listing, tool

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


def test_a_sound_gateway_passes(environment):
    results = check(environment, "--gateway=a")
    resource = f"{environment['AUTHSRV_ISSUER']}/mcp"
    assert [*results][-4:] == ["a upstream", "a rules", "a bypass", resource]
    assert failures(results) == {}


@sqlite_only
def test_it_names_tools_that_have_no_rule_and_rules_that_miss(environment, upstream):
    misspelt = {"lok": READ, "tip": TIP | {"summary": "Tip {who}", "amount": "dollars"}}
    results = check(
        environment,
        save("hiding", upstream, tools={"tip": TIP}, arguments={"account": "agent_id"}),
        save("typos", upstream, tools=misspelt, arguments={"acount": "agent_id"}),
    )
    hidden = "Tools that have no rule, and so are hidden: look."
    assert results["hiding rules"]["detail"] == hidden
    assert failures(results) == {
        "typos rules": "Rules that have no tool: lok. Arguments that the rule's tool does not take:"
        f" dollars in tip, who in tip. [arguments] that no tool takes: acount. {hidden}"
    }


@sqlite_only
def test_it_says_when_an_upstream_answers_without_the_header(environment):
    with listing(TOOLS) as url:
        results = check(environment, save("ignored", url), save("loopback", url, headers={}))
    assert [*failures(results)] == ["ignored bypass"]
    for name in "ignored bypass", "loopback bypass":
        assert "answers without a header from the gateway" in results[name]["detail"]


@sqlite_only
def test_each_faulty_gateway_is_reported_with_its_cause(environment, upstream):
    failed = failures(
        check(
            environment,
            "--gateway=missing",
            save("scope", upstream, tools={"look": READ | {"scope": "nope"}}),
            save("down", f"http://127.0.0.1:{free_port()}/mcp"),
            save("secret", upstream, headers={"Gateway-Secret": "old"}),
            save("path", f"{upstream}x"),
        )
    )
    causes = {
        "missing": "No such file",
        "scope": "tools.look",
        "down upstream": "cannot be reached",
        "secret upstream": "HTTP 401",
        "path upstream": "HTTP 404",
    }
    assert [*failed] == [*causes]
    assert all(cause in failed[name] for name, cause in causes.items()), failed


@sqlite_only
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
