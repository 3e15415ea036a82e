"""A mistake in a gateway file stops start-up, with its key and how to mend it."""

from pathlib import Path

import pytest

from authsrv.core.errors import RequestError
from authsrv.domain.resources.models import Scope, Scopes
from authsrv.domain.resources.resources import all_resources
from authsrv.gateway.accounts import SHARED, read_accounts
from authsrv.gateway.file import read_file
from authsrv.server.gateways import Gateways
from tests.support.programs import free_port

UPSTREAM = 'upstream = "http://127.0.0.1:1/mcp"\n'


@pytest.fixture
def start(authority, tmp_path, monkeypatch):
    def start(*texts):
        files = [Path(f"{name}.toml") for name in "ab"[: len(texts)]]
        for file, text in zip(files, texts, strict=True):
            file.write_text(text)
        return Gateways(authority.site.flask, files).all

    monkeypatch.chdir(tmp_path)
    return start


def registered(authority):
    with authority.site.node.session() as db:
        return {resource.url: resource.id for resource in all_resources(db)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tools\n", "a.toml: It is not valid TOML in UTF-8: .* line 2"),
        ("timeout =\u00a09", "no-break space"),
        ('upstrem = "x"', "upstrem: There is no such key. Use upstream."),
        ('resource = "http://mcp.example/mcp"', "resource: The server's URL .*https"),
        ('rate_limit = "lots"', "rate_limit: .*60/minute"),
        ('rate_store = "shoebox://"', "rate_store: "),
        ("timeout = 0", "timeout: Input should be greater than 0"),
        ('[tools]\nlook = "read"', r'tools.look: Write it as \{ rule = "read" \}'),
        ('[tools]\nresource = "x"', "tools.resource: .* above the first"),
        ('[tools]\nlook = { rule = "reed" }', "tools.look.rule: Input should be 'public', 'read'"),
        ('[tools]\n"*" = { rule = "read" }', r'tools."\*": Tools take no wildcard'),
        ('[tools]\nt = { rule = "write", ammount = "usd" }', "tools.t.ammount: .* Use amount"),
        ('[tools]\nt = { rule = "read", amount = "usd" }', "tools.t: .* takes no amount"),
        ('[tools]\nt = { rule = "read", payee = "to" }', "tools.t: .* takes no payee"),
        ('[tools]\nt = { rule = "write", payee = "to[0]" }', "tools.t.payee: Name an argument"),
        ('[tools]\nt = { rule = "write", payee = ["{a}{b}"] }', "tools.t.payee: Put a space"),
        (
            '[arguments]\nto = { env = "PATH" }\n[tools]\nt = { rule = "write", payee = "to" }',
            "arguments.to: A payee is shown",
        ),
        ('[tools]\nt = { rule = "write", amount = "" }', "tools.t.amount: "),
        ('[tools]\nt = { rule = "write", quote = "t" }', "tools.t.quote: A quote changes nothing"),
        ('[tools]\nt = { rule = "write", quote = "q" }', 'tools.t.quote: .* q = { rule = "read" }'),
        ('[tools]\nt = { rule = "write", quote = "q", amount = "usd" }', "tools.t: A quote gives"),
        ('[tools]\nt = { rule = "write", summary = "{to[0]}" }', "tools.t.summary: "),
        ('[tools]\nt = { rule = "write", accepts = ["bootstrap"] }', "tools.t: Only apps and keys"),
        ('[tools]\nt = { rule = "read", scope = "mcp:trade" }', "tools.t: mcp:trade writes"),
        ('[tools]\nt = { rule = "read", scope = "plan" }', "tools.t: .*no plan. It has: mcp:read"),
        ('[tools]\nt = { rule = "actions" }', "tools.t: Add manifests"),
        ('[tools]\nt = { rule = "actions", manifests = ["gone.json"] }', "tools.t: gone.json"),
        ('[resources]\n"a://*/b" = { rule = "read" }', "Put \\* only at the end"),
        ('[prompts]\n"*" = { rule = "write" }', r'prompts."\*".rule: '),
        ('[arguments]\nagentId = "token"', "arguments.agentId: Input should be 'agent_id'"),
        (
            '[headers]\nAuthsrv-Agent-Id = "1"',
            "headers.Authsrv-Agent-Id: This header cannot be set",
        ),
        ('[headers]\nX-Key = { env = "UNSET_KEY" }', "headers.X-Key: Set UNSET_KEY"),
        ('[headers]\nX-Key = "a\\nb"', "headers.X-Key: The value must be one line"),
        ('[tools]\nt = { rule = "write", amount = "5" }', "tools.t.amount: .* no quotes"),
        ('[tools]\nt = { rule = "write", amount = -1 }', "tools.t.amount: "),
        ('[tools]\nt = { rule = "write", amount = nan }', "tools.t.amount: "),
        ('[tools]\nt = { rule = "write", describe = "f" }', "tools.t.describe: Add code ="),
        ('[tools]\nt = { rule = "write", describe = "f", amount = 0 }', "tools.t: A function"),
        ('[tools]\nt = { rule = "read", outcome = "f" }', "tools.t: .* takes no outcome"),
        ('[tools]\nt = { rule = "depends" }', "tools.t: Add describe"),
        ('code = "gone.py"', "code: gone.py: FileNotFoundError"),
        ('command = "broker --paper"', "command: Give a list of words"),
        ('[env]\nA = "b"', "env.A: Only a command"),
        ("[agents]", "agents: .* at least 1"),
        ("[agents.a]", "agents.a.owner: This key is missing"),
        ('[agents.a]\nowner = "ada"', "agents.a.owner: Give the owner as an email"),
        ('[agents.a]\nowner = "a@example.com"\ntimeout = 5', "agents.a.timeout: .* above the"),
        ('[agents.a]\nowner = "a@example.com"\nheaders = { A = 1 }', "agents.a.headers.A: Give"),
        ('multi_tenant = true\n[agents.a]\nowner = "a@example.com"', "multi_tenant: Remove this"),
        ('key_prefix = "no spaces"', "key_prefix: "),
        ('resource = "https://mcp.example/token"', "resource: authsrv serves /token"),
        (
            'resource = "https://mcp.example/connections/mcp"',
            "resource: authsrv serves /connections/",
        ),
        ('resource = "https://mcp.example"', "resource: authsrv serves /\\."),
    ],
)
def test_a_mistake_is_named_and_registers_nothing(start, authority, text, message):
    before = registered(authority)
    with pytest.raises(RequestError, match=message):
        start(UPSTREAM + text)
    assert registered(authority) == before


@pytest.mark.parametrize("url", ["127.0.0.1:3001", "http://h:port/mcp", "http://me:s3cret@h/mcp"])
def test_an_upstream_that_is_no_plain_url_is_refused_and_not_quoted(start, url):
    with pytest.raises(RequestError, match=r"a.toml: upstream: ") as refused:
        start(f'upstream = "{url}"')
    assert "s3cret" not in refused.value.message


def test_an_empty_file_is_told_how_to_get_one(start):
    with pytest.raises(RequestError, match=r"It is empty\. `authsrv gateway init URL`"):
        start("\n")


def test_two_gateways_need_paths_of_their_own_and_are_registered_once(start, authority):
    def at(url):
        return f'{UPSTREAM}resource = "https://{url}"'

    for other in "two.example/a/mcp", "one.example/a/other":
        with pytest.raises(RequestError, match=r"a.toml: resource: b.toml serves /a/"):
            start(at("one.example/a/mcp"), at(other))
    start(at("one.example/a/mcp/"), at("one.example/b/mcp"))
    first = registered(authority)
    start(at("one.example/a/mcp"))
    assert registered(authority) == first
    assert {"https://one.example/a/mcp", "https://one.example/b/mcp"} <= first.keys()


def test_rules_take_their_scopes_from_a_resource_that_has_its_own(start, authority):
    own = (Scope(name=n, label=n, description=n, writes=n == "act") for n in ("see", "plan", "act"))
    authority.site.add_resource("https://own.example/mcp", scopes=Scopes(tuple(own)))
    tools = (
        '[tools]\na = {rule = "read"}\nb = {rule = "read", scope = "plan"}\nc = {rule = "write"}'
    )
    [gateway] = start(f'{UPSTREAM}resource = "https://own.example/mcp"\n{tools}')
    assert [rule.scope for rule in gateway.rules.tools().values()] == ["see", "plan", "act"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_and_its_secret_are_read_as_editors_save_them(start, encoding):
    path = Path("saved.toml")
    path.write_bytes(f'{UPSTREAM}[headers]\r\nX-Key = {{ env = "KEY" }}\r\n'.encode(encoding))
    Path(".env").write_text("KEY=a${b}\n")
    assert read_accounts(read_file(path))[SHARED].secrets == ["a${b}"]


def test_serve_stops_with_one_line_for_a_missing_file(authority):
    stopped = authority.site.cli("serve", "--gateway", "missing.toml", "--port", free_port())
    assert stopped.exit_code == 1
    assert "missing.toml: No such file or directory. `authsrv gateway init URL`" in stopped.output
