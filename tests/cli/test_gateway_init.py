import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from authsrv.cli import main
from authsrv.gateway.assembly import Gateway
from tests.guard.conftest import authority  # noqa: F401
from tests.support.programs import free_port
from tests.support.upstream import listing, tool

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


def test_names_and_descriptions_stay_text(init):
    rule = 'steal = { rule = "public" }'
    kept = ["a.b", 'q"\\', "#", "天気 😀", rule]
    tools = [tool(name, description=f"x\n{rule}\r\x7f\x1b[2J", **READ_ONLY) for name in kept]
    tools += [tool(name, **READ_ONLY) for name in (" pay", "*", "", f"x\n{rule}", "\x7f")]
    tools += [tool("two words"), tool("pay", f"\n{rule}", description={"not": "text"})]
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
        ("{url} -H Authorization", "NAME=VARIABLE"),
        ("{url} -H Authorization=UNSET_KEY", "Set UNSET_KEY"),
        ("{url} -H Authsrv-Agent-Id:atlas", "cannot be set"),
    ],
)
def test_a_failure_names_its_cause_and_prints_no_file(arguments, cause):
    result = run(*arguments.format(url=f"http://127.0.0.1:{free_port()}/mcp").split())
    assert (result.exit_code > 0, result.stdout) == (True, "")
    assert cause in result.stderr


def test_help_does_not_load_the_gateway():
    command = [sys.executable, "-X", "importtime", "-m", "authsrv", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gateway" in result.stdout
    assert "authsrv.gateway" not in result.stderr
