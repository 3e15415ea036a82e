"""`authsrv key import` in batches, and files too large for any command."""

import itertools
import signal
from contextlib import contextmanager

import click
import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from authsrv.cli import console
from authsrv.core.db import batches
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.models import Token
from authsrv.domain.keys import key_import
from authsrv.domain.keys.key_file import read_key_file
from authsrv.domain.ownership import recheck
from authsrv.domain.resources.models import DEFAULT_SCOPES, Resource
from tests.support.bulk import count, crashing_after
from tests.support.keys import import_keys, old_key, unended
from tests.support.marks import sqlite_only
from tests.web.portal.test_account_races import race


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(batches, "SIZE", 2)
    return [(old_key(), f"a{n}", f"u{n % 3}@example.com") for n in range(5)]


@sqlite_only
def test_a_fault_in_the_last_batch_stops_the_first(site, rows):
    result = import_keys(site, [*rows, (old_key(), "a0", "eve@example.com")])
    assert "Nothing was imported.\nLine 7: The agent has another owner" in result.output
    assert count(site, Token) == 0


def test_running_it_again_after_a_crash_imports_the_rest(site, rows):
    with crashing_after(1):
        import_keys(site, rows)
    assert [site.resource.accepts(key) for key, *_ in rows] == [1, 1, 0, 0, 0]
    said = import_keys(site, rows).output
    assert said == "Imported: 3\nAlready here: 2\nNew accounts: 1\nNew agents: 3\n"
    assert all(site.resource.accepts(key) for key, *_ in rows)


def before_batch(monkeypatch, number, change):
    batch, numbers = batches.batch, itertools.count()

    def changing_first(db):
        if next(numbers) == number:
            change()
        return batch(db)

    monkeypatch.setattr(batches, "batch", changing_first)


@pytest.mark.parametrize(
    ("stored", "says"), [(0, "Nothing was imported."), (1, "The keys before line 4 were imported")]
)
def test_it_loses_the_race_with_removing_the_server(site, rows, monkeypatch, stored, says):
    before_batch(monkeypatch, stored, lambda: site.cli("resource", "remove", site.resource.url))
    result = import_keys(site, rows)
    assert result.exit_code == 1
    assert says in result.output
    assert "removed" in result.output
    assert unended(site) == []


def test_it_stops_once_the_server_is_only_for_listed_agents(site, rows, monkeypatch):
    def list_none():
        with site.node.session.begin() as db:
            db.get_one(Resource, site.resource.client_id).listed_agents = {}

    before_batch(monkeypatch, 1, list_none)
    assert "only for the agents that its operator has listed" in import_keys(site, rows).output
    assert count(site, Token) == 2


def test_no_transaction_is_open_while_a_command_imports_or_asks(site, rows, monkeypatch):
    was_open = []

    def note(*arguments, **named):
        was_open.append(console.db().in_transaction())

    monkeypatch.setattr(recheck, "move_claimed", note)
    monkeypatch.setattr(click, "confirm", note)
    assert import_keys(site, rows).exit_code == 0
    assert site.cli("user", "revoke-all").exit_code == 0
    assert was_open == [False, False]


def test_a_removal_that_meets_a_batch_under_way_ends_its_keys(site, rows):
    terms = site.resource.client_id, Limits()
    read = read_key_file("key,agent_id,owner\n" + ",".join(rows[0]), DEFAULT_SCOPES, "mcp:read")
    race(
        lambda: key_import.import_keys(site.node, read, *terms),
        lambda: site.cli("resource", "remove", site.resource.url),
        after="authsrv.domain.connections.issue.lock_resource",
        patience=1,
    )
    assert (count(site, Token), unended(site)) == (1, [])


@sqlite_only
@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("key import", "50 MB"),
        ("resource add https://other.example.com/mcp --scopes", "1 MB"),
        ("client add --document", "1 MB"),
    ],
)
def test_a_huge_file_is_refused_by_its_size(site, tmp_path, command, limit):
    path = tmp_path / "huge"
    with path.open("wb") as file:
        file.truncate(51_000_000)
    result = site.cli(*command.split(), path)
    assert result.exit_code == 1
    assert f"larger than {limit}" in result.output


def ctrl_c():
    raise KeyboardInterrupt


def outage():
    raise OperationalError("COMMIT", None, Exception("connection lost"))


def terminate():
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    signal.raise_signal(signal.SIGTERM)


@sqlite_only
@pytest.mark.parametrize("stop", [ctrl_c, terminate, outage])
@pytest.mark.parametrize("committed", [False, True])
def test_stopped_around_a_commit_it_says_which_keys_it_imported(
    site, rows, monkeypatch, stop, committed
):
    batch, numbers = batches.batch, iter(range(3))

    @contextmanager
    def stopping_in_the_second(db):
        is_second = next(numbers) == 1
        with batch(db):
            yield
            if is_second and not committed:
                stop()
        if is_second:
            stop()

    with monkeypatch.context() as patch:
        patch.setattr(batches, "batch", stopping_in_the_second)
        result = import_keys(site, rows)
    stored = 4 if committed else 2
    assert result.exit_code == 1
    assert "before line 4 were imported; those on lines 4 to 5 may have been;" in result.output
    assert [site.resource.accepts(key) for key, *_ in rows] == [n < stored for n in range(5)]
    assert f"Imported: {5 - stored}\nAlready here: {stored}\n" in import_keys(site, rows).output


@sqlite_only
def test_a_database_that_stays_down_leaves_only_one_batch_in_doubt(site, rows, monkeypatch):
    batch, numbers = batches.batch, iter(range(3))

    @contextmanager
    def going_down_in_the_second(db):
        with batch(db):
            yield
            if next(numbers) == 1:
                event.listen(db.get_bind(), "before_cursor_execute", lambda *_: outage())
                outage()

    monkeypatch.setattr(batches, "batch", going_down_in_the_second)
    said = import_keys(site, rows).output
    assert "before line 4 were imported; those on lines 4 to 5 may have been; the rest" in said
