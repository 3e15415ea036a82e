"""Making a key or a bootstrap token in the portal."""

import html
import json
import re
import shlex
import subprocess
from datetime import timedelta

from mcp.server.mcpserver import MCPServer
from sqlalchemy import select

from authsrv.core.db.engine import Base
from authsrv.guard import Config, Guard
from tests.support.actors import secret_in, words
from tests.support.backend import ExampleBackend
from tests.support.chain import Key
from tests.support.keys import claims
from tests.support.marks import pooled_too, sqlite_only
from tests.support.mcp import listen, serving
from tests.support.programs import require
from tests.support.site import in_parallel

FORM = {"label": "Cron", "agent_id": "new", "agent_name": "Atlas"}


def shown(page, name):
    block = re.search(rf'<pre id="{name}"[^>]*>(.*?)</pre>', page.text, re.S)[1]
    return html.unescape(block)


def run(line):
    require("curl")
    done = subprocess.run(
        ["sh", "-c", line], capture_output=True, check=True, env={"PATH": "/usr/bin:/bin"}
    )
    return json.loads(done.stdout)


def test_a_key_is_shown_once_and_is_a_connection_like_any_other(site, ada, caplog):
    caplog.set_level("DEBUG")
    page = ada.post("/keys/new", **FORM)
    key = shown(page, "secret")
    assert "no-store" in page.headers["Cache-Control"]
    found = claims(site, key)
    assert (found["credential"], found["scope"]) == ("key", "mcp:read")
    assert not {"exp", "client_id"} & set(found)
    assert not site.add_resource("https://other.example.com/mcp").accepts(key)

    listed = ada.get("/connections")
    assert "Cron" in words(listed)
    assert key[-4:] in words(listed)
    with site.node.session() as db:
        stored = [db.execute(select(table)).all() for table in Base.metadata.sorted_tables]
    notice = site.mailbox.wait_for(ada.email, containing="A key was made")
    detail = ada.get(f"/connections/{found['connection_id']}")
    for later in (listed.text, detail.text, stored, notice.get_content(), caplog.text):
        assert key[-12:] not in str(later)

    ada.post(f"/connections/{found['connection_id']}/revoke", decision="allow")
    assert not site.resource.accepts(key)


@sqlite_only
def test_the_lines_on_the_page_work_against_a_guarded_server(make_site):
    listener, origin = listen()
    site = make_site(listen=True, resource=f"{origin}/mcp")
    resource, mcp = site.resource, MCPServer("Tips")
    config = Config(
        issuer=site.issuer,
        resource=resource.url,
        client_id=resource.client_id,
        client_secret=resource.client_secret,
    )
    guard = Guard(mcp, config)

    @mcp.tool()
    @guard.read()
    def balance() -> int:
        return 1

    ada = site.sign_in("ada@example.com")
    page = ada.post("/keys/new", **FORM)
    key = shown(page, "secret")
    with serving(guard.app(), listener):
        assert run(shown(page, "curl"))["result"]["serverInfo"]["name"] == "Tips"

    (cursor,) = json.loads(shown(page, "cursor"))["mcpServers"].values()
    assert cursor == {"url": resource.url, "headers": {"Authorization": f"Bearer {key}"}}
    command = shlex.split(shown(page, "claude-code"))
    assert command[:5] == ["claude", "mcp", "add", "--transport", "http"]
    assert command[-3:] == [resource.url, "--header", f"Authorization: Bearer {key}"]

    page = ada.post("/keys/bootstrap", agent_id=claims(site, key)["agent_id"])
    assert resource.accepts(run(shown(page, "curl"))["agent_api_key"])


@sqlite_only
def test_keys_and_bootstrap_tokens_need_a_fresh_sign_in(site, ada):
    agent_id = claims(site, ada.create_key())["agent_id"]
    site.clock.advance(minutes=11)
    for path in ("/keys/new", "/keys/bootstrap"):
        assert ada.post(path, label="Late", agent_id=agent_id).url.path == "/login"
    ada.sign_in()
    assert "Late" not in words(ada.get("/connections"))
    assert claims(site, ada.create_bootstrap_token(agent_id))["scope"] == "setup"


@sqlite_only
def test_a_key_works_through_its_last_day(site, ada):
    key = ada.create_key(end_date=(site.clock() + timedelta(days=1)).date().isoformat())
    site.clock.advance(seconds=claims(site, key)["exp"] - site.clock().timestamp() - 30)
    assert site.clock().strftime("%H:%M") == "23:59"
    assert site.resource.accepts(key)
    site.clock.advance(seconds=30)
    assert not site.resource.accepts(key)


@sqlite_only
def test_a_refused_form_makes_neither_key_nor_agent(site, ada):
    bobs = claims(site, site.sign_in("bob@example.com").create_key())["agent_id"]
    site.resource.declare_writes()
    for change, status in [
        ({"label": " "}, 400),
        ({"scope": "setup"}, 400),
        ({"end_date": "2001-01-01"}, 400),
        ({"scope": "mcp:trade", "confirm": "never"}, 400),
        ({"agent_id": bobs}, 404),
        ({"agent_id": "agt_missing"}, 404),
    ]:
        assert ada.post("/keys/new", **FORM | change).status_code == status, change
    assert ada.post("/keys/bootstrap", agent_id=bobs).status_code == 404
    assert [agent["agent_id"] for agent in site.records("agent", "list")] == [bobs]


@pooled_too
def test_the_cap_on_keys_holds_in_parallel(site, ada, monkeypatch):
    monkeypatch.setattr("authsrv.domain.keys.minting.MAX_KEYS", 3)
    form = {"label": "More", "agent_id": claims(site, ada.create_key())["agent_id"]}
    replies = in_parallel(*[lambda: ada.post("/keys/new", **form)] * 6)
    assert sorted(reply.status_code for reply in replies) == [200] * 2 + [400] * 4


@sqlite_only
def test_with_several_servers_one_must_be_chosen(site, ada):
    other = site.add_resource("https://other.example.com/mcp")
    assert other.url in words(ada.get("/keys/new"))
    assert ada.post("/keys/new", **FORM).status_code == 400
    assert other.accepts(ada.create_key(other))


@sqlite_only
def test_a_wallet_makes_a_key_for_an_agent_of_the_operators_api(make_site):
    with ExampleBackend() as backend:
        site = make_site(
            agents_url=backend.url, agents_token=backend.token, allow_agent_creation=False
        )
        owner, wallet = site.person(), Key()
        owner.sign_in_with_wallet(wallet)
        backend.put("a1", wallet.identity)
        assert owner.post("/keys/new", **FORM).status_code == 403
        key = owner.create_key(agent_id="a1")
        assert claims(site, key)["identity"] == wallet.identity
        backend.put("a1", Key().identity)
        site.clock.advance(hours=1)
        assert not site.resource.accepts(key)


@sqlite_only
def test_a_bootstrap_token_for_a_new_agent_ignores_the_confirmation_as_for_any(site, ada):
    site.resource.declare_writes()
    form = {"agent_id": "new", "agent_name": "Atlas", "ceiling": "mcp:read", "confirm": "never"}
    assert claims(site, secret_in(ada.post("/keys/bootstrap", **form)))["scope"] == "setup"
