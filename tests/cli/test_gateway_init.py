import re
import subprocess
import sys
import tomllib
from functools import partial

import pytest
from click.testing import CliRunner

from authsrv.cli import main
from authsrv.gateway.assembly import Gateway
from tests.guard.conftest import authority  # noqa: F401
from tests.support.actors import secret_in, words
from tests.support.marks import sqlite_only
from tests.support.programs import free_port
from tests.support.upstream import listing, listing_on_stdio, tool

READ, WRITE = {"rule": "read"}, {"rule": "write"}
READ_ONLY = {"annotations": {"readOnlyHint": True}}


def run(*arguments):
    return CliRunner().invoke(main, ["gateway", "init", *arguments], catch_exceptions=False)


@pytest.fixture
def init(authority, tmp_path):  # noqa: F811
    def parsed_once_a_gateway_takes_it(*arguments):
        result = run(*arguments)
        assert result.exit_code == 0, result.output
        (file := tmp_path / "gateway.toml").write_bytes(result.stdout_bytes)
        Gateway(authority.site.node, file)
        return tomllib.loads(result.stdout)

    return parsed_once_a_gateway_takes_it


def test_a_tool_is_a_write_unless_it_declares_itself_read_only(init):
    tools = [
        tool("look", "agentId", **READ_ONLY),
        tool("pay"),
        tool("vague", annotations={"readOnlyHint": "true"}),
        *[tool("twice", **READ_ONLY), tool("twice"), tool("twice", **READ_ONLY)],
    ]
    with listing(tools, prompts=[{"name": "greet"}]) as url:
        assert init(url) == {
            "upstream": url,
            "headers": {},
            "arguments": {"agentId": "agent_id"},
            "tools": {"look": READ, "pay": WRITE, "vague": WRITE, "twice": WRITE},
            "prompts": {"*": READ},
            "surveyed": {"look": ["agentId"], "pay": [], "vague": [], "twice": []},
        }


@pytest.mark.parametrize(
    "offered",
    [
        {"tools": [], "resources": [{"uri": "file:///a"}]},
        {"tools": [tool("chart", _meta={"ui": {"resourceUri": "ui://chart"}})]},
    ],
)
def test_resources_and_the_pages_of_mcp_apps_can_be_read(init, offered):
    with listing(**offered) as url:
        assert init(url)["resources"] == {"*": READ}


def test_names_that_suggest_a_read_are_grouped_and_accepted_in_one_step(init):
    likely = ["get_order", "listOpenOrders", "Fetch Ticker", "is-contract"]
    others = ["getaway", "get_or_create_wallet", "list_nft", "get_private_key", "delete_list"]
    mixed = [tool(name) for name in sorted(likely + others)]
    said = [
        tool("get_paid", annotations={"readOnlyHint": False}),
        tool("get_rid", annotations={"destructiveHint": True}),
    ]
    with listing(mixed + said) as url:
        assert all(rule == WRITE for rule in init(url)["tools"].values())
        accepted = init(url, "--accept-reads")["tools"]
        plain = run(url)
    assert {name for name, rule in accepted.items() if rule == READ} == set(likely)
    assert "4 tools" in plain.stderr
    before, group = plain.stdout.split("These names suggest a read")
    assert tomllib.loads(before + group.replace('"write"', '"read"'))["tools"] == accepted
    with listing([tool("desk_get_price"), tool("desk_buy")]) as url:
        assert init(url, "--accept-reads")["tools"] == {"desk_get_price": READ, "desk_buy": WRITE}


def test_it_says_whose_money_the_server_holds(init):
    wallet = "0x" + "ab" * 20
    with listing([]) as url:
        assert init(url, "--multi-tenant")["multi_tenant"] is True
        adas = init(url, "--owner", " Ada.L@Example.com")["agents"]
        assert adas == {"ada-l-agent": {"owner": "ada.l@example.com"}}
        [agent] = init(url, "--owner", wallet)["agents"].values()
        assert agent == {"owner": f"wallet:{wallet}"}


def test_a_command_is_surveyed_and_no_secret_reaches_the_file(init, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("BROKER_KEY=hunter2-from-env\n")
    send = tool("send", "to", description="Signs with $BROKER_KEY or hunter2-of-its-own")
    send["inputSchema"]["properties"]["privateKey"] = {"default": "hunter2-of-its-own"}
    command = listing_on_stdio(tmp_path, [send])
    arguments = "--owner", "ada@example.com", "--env", "BROKER_KEY", "--", *command
    file, result = init(*arguments), run(*arguments)
    assert file["command"] == command
    assert file["agents"]["ada-agent"]["env"] == {"BROKER_KEY": {"env": "BROKER_KEY"}}
    assert "Signs with [hidden] or [hidden]" in result.stdout
    assert '# privateKey = { env = "PRIVATE_KEY" }' in result.stdout
    assert "shown_arguments" in result.stdout
    assert "privateKey" in result.stderr

    monkeypatch.setenv("BROKER_KEY", "hunter2-is-wrong")
    failed = run(*arguments)
    assert (failed.exit_code, failed.stdout) == (1, "")
    assert "The broker refused [hidden]" in failed.stderr
    assert "hunter2" not in result.output + failed.output


def test_a_multi_tenant_command_must_be_told_who_calls(init, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = listing_on_stdio(tmp_path, [tool("pay", "agent_id")])
    assert init("--multi-tenant", "--", *command)["arguments"] == {"agent_id": "agent_id"}
    listing_on_stdio(tmp_path, [tool("pay", "account")])
    assert "which agent is calling" in run("--multi-tenant", "--", *command).stderr


@pytest.mark.parametrize(("path", "typed"), [("/mcp/", "/mcp?v=1"), ("/mcp", "/mcp/?v=1")])
def test_a_url_that_redirects_to_its_slash_form_gives_that_form(init, path, typed):
    with listing([tool("pay")], path=path) as url:
        assert init(url.removesuffix(path) + typed)["upstream"] == f"{url}?v=1"


@sqlite_only
def test_the_file_serves_its_owner_a_write_whose_name_has_a_space(make_site, tmp_path):
    with listing([tool("Desk Quote", "size")]) as url:
        (file := tmp_path / "gateway.toml").write_text(run(url, "--owner=ada@example.com").stdout)
        site = make_site(resource=None, listen=True, gateways=[file])
        ada = site.sign_in("ada@example.com")
        only_it = {"scope": "mcp:trade", "allow": "some", "tools": "Desk Quote"}
        key = secret_in(ada.post("/keys/new", label="Script", agent_id="ada-agent", **only_it))
        headers = {"Authorization": f"Bearer {key}"}
        call = partial(site.http.post, "/tool/Desk%20Quote", json={"size": 2}, headers=headers)
        page = ada.get(re.search(r"/approvals/\w+", call().text)[0])
        assert "Desk Quote" in words(page)
        ada.form(page, "Approve").submit()
        assert '"arguments":{"size":2}' in call().text


def test_names_and_descriptions_stay_text(init):
    rule = 'steal = { rule = "public" }'
    kept = ["a.b", 'q"\\', "#", "天気 😀", rule]
    tools = [tool(name, description=f"x\n{rule}\r\x7f\x1b[2J", **READ_ONLY) for name in kept]
    tools += [tool(name, **READ_ONLY) for name in (" pay", "*", "", f"x\n{rule}", "\x7f")]
    tools += [tool("x" * 129), tool("pay", f"\n{rule}", description={"not": "text"})]
    with listing(tools) as url:
        assert init(url)["tools"] == dict.fromkeys(kept, READ) | {"pay": WRITE}
        assert run(url).stdout.count("# Left out") == 6


def test_headers_are_sent_and_one_from_the_environment_stays_out_of_the_file(init, monkeypatch):
    monkeypatch.setenv("TIPS_KEY", "Bearer hunter2")
    with listing([], needs={"Authorization": "Bearer hunter2", "X-Team": 'a="b:c"'}) as url:
        file = init(url, "--header", "Authorization=TIPS_KEY", "-H", 'X-Team: a="b:c"')
        refused = run(url)
    assert file["headers"] == {"Authorization": {"env": "TIPS_KEY"}, "X-Team": 'a="b:c"'}
    assert (refused.exit_code, refused.stdout) == (1, "")
    assert "HTTP 401. Check the headers" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{url}", "cannot be reached"),
        ("127.0.0.1:3001/mcp", "whole URL"),
        ("-- npx broker", "--owner IDENTITY"),
        ("{url} --owner ada@example.com --multi-tenant", "--owner IDENTITY"),
        ("{url} --owner ada", "--owner: Give the owner as an email"),
        ("{url} --env PATH", "Only a command gets an environment"),
        ("--multi-tenant -- no-such-broker", "no-such-broker"),
        ("--multi-tenant --env UNSET_KEY -- broker", "Set UNSET_KEY"),
        ("--multi-tenant --env KEY=hunter2 -- broker", "only its name"),
        ("--multi-tenant -- broker --api-key=hunter2", "--api-key would put a secret"),
        (
            "--multi-tenant -- no-docker -e API_KEY=hunter2 broker",
            "API_KEY would put a secret",
        ),
        (
            "--multi-tenant -- no-docker -e BROKER_TOKEN=hunter2 broker",
            "BROKER_TOKEN would put",
        ),
        ("--multi-tenant -- no-broker api-key=hunter2", "api-key would put a secret"),
        ("{url} -H Authorization", "NAME=VARIABLE"),
        ("{url} -H Authorization=UNSET_KEY", "Set UNSET_KEY"),
        ("{url} -H Authsrv-Agent-Id:atlas", "cannot be set"),
    ],
)
def test_a_failure_names_its_cause_and_prints_no_file(arguments, cause):
    result = run(*arguments.format(url=f"http://127.0.0.1:{free_port()}/mcp").split())
    assert (result.exit_code > 0, result.stdout) == (True, "")
    assert cause in result.stderr
    assert "hunter2" not in result.stderr


def test_help_does_not_load_the_gateway():
    command = [sys.executable, "-X", "importtime", "-m", "authsrv", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gateway" in result.stdout
    assert "authsrv.gateway" not in result.stderr
