"""Commands that end many connections: all at once in the first commit, then recorded in batches."""

import pytest

from authsrv.core.db import batches
from authsrv.core.events import Event
from authsrv.domain.accounts.models import BrowserSession, KnownBrowser
from authsrv.domain.connections.models import Connection
from authsrv.domain.upkeep import prune
from tests.support.accounts import is_signed_in
from tests.support.actors import words
from tests.support.bulk import count, crashing_after
from tests.support.keys import unended
from tests.support.marks import sqlite_only

ADA = "ada@example.com"


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(batches, "SIZE", 2)


@pytest.mark.parametrize(
    ("command", "undo", "reason"),
    [
        ("user revoke-all --yes", None, "revoked_by_operator"),
        ("user revoke {user}", None, "revoked_by_operator"),
        ("user disable {user}", "user enable {user}", "account_disabled"),
        ("client block {client}", "client unblock {client}", "client_blocked"),
    ],
)
def test_a_crash_after_the_first_commit_revives_nothing(site, ada, app, command, undo, reason):
    def run(line):
        return site.cli(*line.format(user=ADA, client=app.client_id).split())

    old = [app.connect(ada) for _ in range(3)]
    with crashing_after(1):
        run(command)
    assert len(unended(site)) == 3
    if undo:
        assert run(undo).exit_code == 0
    assert not any(site.resource.accepts(one.access) for one in old)
    assert app.refresh(old[0].refresh).status_code == 400
    assert site.records("user", "connections", ADA) == []

    again = site.sign_in(ADA)
    assert "This connection has ended" in words(again.get(f"/connections/{old[0].id}"))
    assert again.get("/connections").status_code == 200
    new = app.connect(again, agent_id=old[0].agent_id)
    assert site.resource.accepts(new.access)

    assert max(prune(site.node)) == 2
    assert count(site, Connection, Connection.end_reason == reason) == 3
    assert count(site, Event, Event.kind == "connection.ended") == 3
    assert [site.resource.accepts(one.access) for one in (*old, new)] == [0, 0, 0, 1]
    assert is_signed_in(again)


@sqlite_only
def test_an_unfinished_revocation_leaves_everyone_else_alone(site, ada, app):
    other_server, bob = site.add_resource("https://other.example.com/mcp"), site.sign_in("b@b.com")
    key = bob.create_key(resource_id=site.resource.client_id)
    for command in (
        ("user", "revoke", ADA),
        ("client", "block", app.client_id),
        ("resource", "remove", other_server.url),
    ):
        with crashing_after(1):
            site.cli(*command)
    assert site.resource.accepts(key)
    assert is_signed_in(ada)
    list(prune(site.node))
    assert site.resource.accepts(key)


def test_removing_a_server_lists_none_of_its_keys_from_the_first_commit(site, ada):
    for _ in range(3):
        ada.create_key()
    with crashing_after(3):  # the removal, the count that is printed, and one batch
        site.cli("resource", "remove", site.resource.url)
    assert len(unended(site)) == 1
    assert site.records("user", "connections", ADA) == []
    list(prune(site.node))
    assert unended(site) == []


def test_revoke_all_signs_everyone_out_before_it_deletes_their_sessions(site):
    people = [site.sign_in(f"{name}@example.com") for name in "abc"]
    with crashing_after(1):
        site.cli("user", "revoke-all", "--yes")
    assert count(site, BrowserSession) == 3
    assert not any(map(is_signed_in, people))
    people[0].sign_in("a@example.com")
    list(prune(site.node))
    assert (count(site, BrowserSession), count(site, KnownBrowser)) == (1, 1)
    assert is_signed_in(people[0])


def test_securing_ends_everything_in_its_first_commit(site, ada):
    keys = [ada.create_key() for _ in range(3)]
    with crashing_after(1):
        ada.post("/account/secure")
    assert len(unended(site)) == 3
    assert not any(map(site.resource.accepts, keys))
