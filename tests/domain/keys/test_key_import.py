"""`authsrv key import`."""

import json
import threading

from sqlalchemy import func, select

from authsrv.core.db.engine import Base
from authsrv.core.errors import RequestError
from authsrv.core.events import Event
from authsrv.core.secrets import digest
from authsrv.domain.accounts.users import find_user
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.models import Token
from authsrv.domain.keys import key_import
from authsrv.domain.keys.key_file import read_key_file
from authsrv.domain.keys.key_import import Plan
from authsrv.domain.ownership.transfers import transfer_agent
from authsrv.domain.resources.models import DEFAULT_SCOPES
from tests.support.actors import words
from tests.support.backend import ExampleBackend
from tests.support.bulk import prune_up_to_now
from tests.support.chain import Key
from tests.support.keys import claims, import_keys, old_key, unended
from tests.support.marks import pooled_too, sqlite_only
from tests.support.outbox import deliver
from tests.support.site import in_parallel

ADA, BOB = "ada@example.com", "bob@example.com"
UNATTENDED = ("--scope", "mcp:trade", "--confirm", "never", "--daily-limit")


def imported(site, rows, *options, **header):
    result = import_keys(site, rows, *options, "--json", **header)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def everything(site):
    deliver(site)  # or a notice might leave the outbox between two looks
    with site.node.session() as db:
        return [db.execute(select(table)).all() for table in Base.metadata.sorted_tables]


def refused(site, rows, *options, **header):
    """What it says, having changed nothing and printed no key."""
    before = everything(site)
    result = import_keys(site, rows, *options, **header)
    assert result.exit_code != 0
    assert everything(site) == before
    assert not any(row[0] in result.output for row in rows)
    return result.output


def test_keys_and_digests_work_at_once_for_owners_who_sign_in_later(make_site, tmp_path):
    site = make_site(allow_signup=False, allow_agent_creation=False)
    raw, hashed, wallet = old_key(), old_key(), Key()
    path = tmp_path / "keys.csv"
    path.write_text(
        "key,key_sha256,agent_id,owner,label,scope,expires_at,agent_name\n"
        f"{raw},,a1,Ada@Example.com,Café bot,mcp:trade,,Atlas\n"
        f",{digest(hashed).hex()},a2,{wallet.address},,,2100-01-01T00:00:00Z,\n",
        "utf-8-sig",
        newline="\r\n",
    )
    counts = site.records("key", "import", path)
    assert counts == {"imported": 2, "already_here": 0, "new_accounts": 2, "new_agents": 2}
    first = {"agent_id": "a1", "agent_name": "Atlas", "scope": "mcp:read mcp:trade"}
    second = {"identity": wallet.identity, "scope": "mcp:read", "exp": 4102444800}
    assert claims(site, raw).items() >= {**first, "credential": "key"}.items()
    assert claims(site, hashed).items() >= second.items()
    assert raw not in str(everything(site))
    assert not site.mailbox.messages

    ada = site.sign_in(ADA)
    assert "Café bot" in words(ada.get("/connections"))
    page = f"/connections/{claims(site, raw)['connection_id']}"
    assert raw[-4:] in words(ada.get(page))
    ada.post(f"{page}/revoke", decision="allow")
    assert not site.resource.accepts(raw)


@sqlite_only
def test_its_events_have_the_shape_of_those_for_a_key_made_here(site, ada):
    ada.create_key()
    imported(site, [(old_key(), "a1", BOB)])
    with site.node.session() as db:
        shapes = [(one.actor, one.kind, *one.detail) for one in db.scalars(select(Event))]
    of_import = {shape[1:] for shape in shapes if shape[0] == "operator"}
    of_import = {
        shape for shape in of_import if shape[0] not in ("resource.added", "keys.imported")
    }
    assert len(of_import) == 3
    assert of_import <= {shape[1:] for shape in shapes if shape[0] == "user"}


@sqlite_only
def test_bad_rows_are_all_named_and_nothing_is_imported(site, ada, app):
    connected = app.connect(ada)
    archived = claims(site, ada.create_key(agent_name="Old"))["agent_id"]
    ada.post("/agents/archive", agent_id=archived)
    site.sign_in("eve@example.com")
    site.cli("user", "disable", "email:eve@example.com")
    rows = {
        (old_key(), "fresh", BOB): None,
        (old_key(), "fresh", ADA): "another owner",
        (old_key(), connected.agent_id, BOB): "another owner",
        (old_key(), archived, ADA): "archived",
        (old_key(), "eves", "eve@example.com"): "disabled",
        (old_key(), "late", ADA, "2001-01-01"): "expired",
        (connected.access, connected.agent_id, ADA): "in use here",
        (connected.refresh, connected.agent_id, ADA): "in use here",
        (ada.create_key(agent_id=connected.agent_id), "fresh", BOB): "in use here",
    }
    said = refused(site, list(rows), header="key,agent_id,owner,expires_at").splitlines()[1:]
    for line, fault, says in zip(range(3, 11), said, filter(None, rows.values()), strict=True):
        assert fault.startswith(f"Line {line}: ")
        assert says in fault


def test_importing_again_adds_only_what_is_new_and_never_revives_a_key(site):
    rows = [(old_key(), "a1", ADA), (old_key(), "a1", ADA)]
    imported(site, rows[:1])
    counts = imported(site, rows, "--scope", "mcp:trade")
    assert counts == {"imported": 1, "already_here": 1, "new_accounts": 0, "new_agents": 0}
    assert claims(site, rows[0][0])["scope"] == "mcp:read"

    site.resource.api("/connections/revoke", token=rows[1][0])
    assert "Line 3: This key was revoked" in refused(site, rows)
    site.clock.advance(days=site.node.settings.history_days + 1)
    prune_up_to_now(site)
    with site.node.session() as db:
        assert db.get(Token, digest(rows[1][0])) is None
    assert "Line 3: This key was revoked" in refused(site, rows)


def test_the_operator_sets_confirmation_and_the_lower_daily_limit_holds(site, ada):
    site.resource.declare_writes()
    agents = {
        own: claims(site, ada.create_key(scope="mcp:trade", daily_limit=own))["agent_id"]
        for own in ("20", "500", "")
    }
    rows = [(old_key(), agent_id, ADA) for agent_id in (*agents.values(), "fresh")]
    assert "--daily-limit" in refused(site, rows, "--confirm", "never")
    imported(site, rows, *UNATTENDED, "$100")
    imported(site, [(old_key(), agents["20"], ADA)])
    for (key, *_), limit in zip(rows, (20, 100, 100, 100), strict=True):
        assert site.resource.write(key, f"{limit}.01").json()["code"] == "POLICY_DAILY_LIMIT"
        assert site.resource.write(key, f"{limit}").json()["status"] == "run"


def test_the_caps_on_keys_and_agents_count_what_is_here_already(site):
    imported(site, [(old_key(), "a0", ADA)])
    keys = [(old_key(), "a0", ADA) for _ in range(100)]
    assert refused(site, keys).endswith("imported.\nLine 101: An agent can have 100 keys.\n")
    agents = [(old_key(), f"a{n}", ADA) for n in range(1, 201)]
    assert refused(site, agents).endswith("imported.\nLine 201: An account can have 200 agents.\n")


@sqlite_only
def test_the_server_must_be_clear_and_the_file_readable(site, tmp_path):
    other, row = site.add_resource("https://other.example.com/mcp"), (old_key(), "a1", ADA)
    assert "--resource" in refused(site, [row])
    assert "--scope" in refused(site, [row], "--resource", other.url, "--scope", "trade")
    imported(site, [row], "--resource", other.url)
    assert other.accepts(row[0])
    assert "in use here" in refused(site, [row], "--resource", site.resource.url)
    (tmp_path / "keys.csv").write_text("key,agent_id,owner", "utf-16")
    assert "UTF-8" in site.cli("key", "import", tmp_path / "keys.csv").output


def test_the_operators_api_is_asked_in_batches_and_has_the_last_word(make_site):
    with ExampleBackend() as backend:
        site = make_site(agents_url=backend.url, agents_token=backend.token)
        rows = [(old_key(), f"a{n}", f"u{n}@example.com") for n in range(450)]
        for _, agent_id, owner in rows:
            backend.put(agent_id, f"email:{owner}")
        said = refused(site, [rows[0], (old_key(), "a1", BOB), (old_key(), "missing", BOB)])
        assert "Line 3: The agents API names another owner" in said
        assert "Line 4: The agents API has no such agent" in said
        with backend.down():
            assert "did not say" in refused(site, rows)
        with backend.answering({"owners": {"a0": ["email:u0@example.com"]}}):
            assert "Line 3: The agents API did not say" in refused(site, rows[:2])

        backend.calls.clear()
        assert imported(site, rows)["imported"] == 450
        assert backend.calls == {"/owners": 3}
        assert imported(site, [(old_key(), *rows[0][1:])])["new_agents"] == 0
        backend.put("a7", f"email:{BOB}")
        site.clock.advance(hours=1)
        assert not site.resource.accepts(rows[7][0])
        assert site.resource.accepts(rows[8][0])


@pooled_too
def test_the_site_takes_writes_while_the_source_is_slow(make_site):
    with ExampleBackend() as backend:
        site = make_site(agents_url=backend.url, agents_token=backend.token)
        backend.put("a1", f"email:{ADA}")
        key, slow = old_key(), backend.slow()
        slow.__enter__()

        def sign_in_meanwhile():
            try:
                backend.wait_for_call("/owners")
                site.sign_in(ADA)
            finally:
                slow.__exit__(None, None, None)

        counts, _ = in_parallel(lambda: imported(site, [(key, "a1", ADA)]), sign_in_meanwhile)
        assert (counts["imported"], counts["new_accounts"]) == (1, 0)


@sqlite_only
def test_a_registrys_agent_is_checked_on_its_chain(make_site, chain):
    registry, wallet, key = chain.erc721(), Key(), old_key()
    registry.mint(wallet.address, 7)
    site = make_site(rpc_urls=chain.rpc_urls, agent_registry=registry.name)
    assert "in full" in refused(site, [(key, "7", wallet.address)])
    assert "another owner" in refused(site, [(key, registry.agent_id(7), Key().address)])
    imported(site, [(key, registry.agent_id(7).upper(), wallet.address)])
    assert claims(site, key)["agent_id"] == registry.agent_id(7).lower()
    registry.transfer(Key().address, 7)
    chain.mine(10)
    site.clock.advance(hours=1)
    assert not site.resource.accepts(key)


def test_more_rows_than_one_statement_takes_are_all_found_again(site, monkeypatch):
    monkeypatch.setattr("authsrv.core.db.batches.SIZE", 7)
    rows = [(old_key(), f"a{n}", f"u{n}@example.com") for n in range(30)]
    assert imported(site, rows)["imported"] == 30
    assert imported(site, rows)["already_here"] == 30


def store(site, rows):
    """As the command does, but safe to run on a thread beside another command."""
    text = "\n".join(["key,agent_id,owner", *map(",".join, rows)])
    terms = site.resource.client_id, Limits()
    try:
        return key_import.import_keys(
            site.node, read_key_file(text, DEFAULT_SCOPES, "mcp:read"), *terms
        )["imported"]
    except RequestError:
        return 0


@pooled_too
def test_two_imports_at_once_store_each_key_once(site):
    rows = [(old_key(), f"a{n}", f"u{n}@example.com") for n in range(50)]
    assert sorted(in_parallel(lambda: store(site, rows), lambda: store(site, rows))) == [0, 50]
    with site.node.session() as db:
        assert db.scalar(select(func.count(Token.digest))) == 50


@pooled_too
def test_a_transfer_during_an_import_ends_the_imported_key(site, ada, monkeypatch):
    site.sign_in(BOB)
    agent_id, key = claims(site, ada.create_key())["agent_id"], old_key()
    planned, transferred = threading.Event(), threading.Event()
    passes = iter(["checking", "storing"])

    def then_pause(*arguments):
        plan = Plan(*arguments)
        if next(passes) == "storing":
            planned.set()
            transferred.wait(0.3)  # in vain, as long as the import holds the agent
        return plan

    def transfer_meanwhile():
        assert planned.wait(10)
        with site.node.session.begin() as db:
            transfer_agent(site.node, db, agent_id, find_user(db, f"email:{BOB}").id)
        transferred.set()

    monkeypatch.setattr("authsrv.domain.keys.key_import.Plan", then_pause)
    assert in_parallel(lambda: store(site, [(key, agent_id, ADA)]), transfer_meanwhile)[0] == 1
    assert unended(site) == []
