"""Pausing an agent's trading."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from authsrv.core.events import Actor
from authsrv.domain.accounts.step_up import OPERATOR
from authsrv.domain.agents.models import Pause
from authsrv.domain.resources.models import ResourcePause
from authsrv.domain.writes import approvals, pausing
from authsrv.domain.writes.pausing import pause_agent, resume_agent
from tests.support.bulk import count
from tests.support.marks import postgres_only, sqlite_only
from tests.support.site import eventually
from tests.support.statements import statements_of
from tests.support.writes import Trader

PAUSED = "WRITES_PAUSED"


def user_of(trader):
    return trader.resource.introspect(trader.token).json()["sub"]


def pause(site, trader):
    user_id = user_of(trader)
    with site.node.session.begin() as db:
        pause_agent(db, user_id, trader.agent_id, Actor.USER, site.clock())


def resume(site, trader):
    user_id = user_of(trader)
    with site.node.session.begin() as db:
        resume_agent(site.node, db, user_id, trader.agent_id, OPERATOR)


def started(trader):
    """Return an approved request whose write is now running, under the attempt "aaa…"."""
    approved = trader.approved()
    assert trader.confirms(approved, attempt_id="a" * 20) == "run"
    return approved


def test_a_pause_stops_every_write_of_one_agent_and_keeps_it_connected(site, ada, app):
    key, other = Trader.unattended(ada), Trader.unattended(ada)
    chat = Trader.with_app(ada, app, agent_id=key.agent_id)
    approved = chat.approved()
    assert key.tries(attempt_id="a" * 20) == "run"
    pause(site, key), pause(site, key)

    assert {key.tries(), key.tries("500", exit=True), chat.confirms(approved)} == {PAUSED}
    assert key.tries(attempt_id="a" * 20) == PAUSED  # a retry after a lost reply
    assert other.tries() == "run"
    assert site.resource.introspect(key.token).json()["scope"] == "mcp:read mcp:trade"

    resume(site, key)
    assert key.tries() == "run"
    assert chat.confirms(approved) == "CONFIRMATION_REQUIRED"


@postgres_only
def test_the_owner_and_the_operator_pause_at_once_and_both_hold(site, ada, monkeypatch):
    key, lock = Trader.with_key(ada), approvals.lock_rows
    key.ask()

    by_operator = []

    def after_the_operator(*arguments):
        monkeypatch.setattr(approvals, "lock_rows", lock)
        by_operator.append(pool.submit(site.cli, "pause"))
        eventually(lambda: count(site, ResourcePause))  # it holds before it waits for any lock
        lock(*arguments)

    monkeypatch.setattr(approvals, "lock_rows", after_the_operator)
    with ThreadPoolExecutor(1) as pool:
        pause(site, key)
    assert by_operator[0].result().exit_code == 0
    assert site.cli("events").stdout.count("write.cancelled") == 1
    site.cli("resume")
    assert key.tries() == PAUSED


@sqlite_only
@pytest.mark.parametrize("by", ["owner", "operator"])
def test_an_approval_that_is_handed_back_during_a_pause_does_not_run_on_resuming(site, ada, by):
    key = Trader.with_key(ada)
    approved = started(key)
    pause(site, key) if by == "owner" else site.cli("pause")
    assert key.undispatched("a" * 20).is_success
    resume(site, key), site.cli("resume")
    assert key.confirms(approved) == "CONFIRMATION_REQUIRED"


@pytest.mark.parametrize("by", ["owner", "operator"])
def test_nor_does_one_that_is_handed_back_after_the_pause_is_over(site, ada, by):
    key = Trader.with_key(ada)
    approved = started(key)
    pause(site, key) if by == "owner" else site.cli("pause")
    resume(site, key), site.cli("resume")
    assert key.report(approved, "declined").status_code == 409  # it is still running
    assert key.undispatched("a" * 20).is_success
    assert key.confirms(approved) == "CONFIRMATION_REQUIRED"


def test_nor_does_one_that_is_handed_back_while_the_operators_pause_cancels_others(
    site, ada, monkeypatch
):
    key, batch = Trader.with_key(ada), pausing.batch
    Trader.with_key(ada).ask()
    approved = started(key)

    def handing_back_first(db):
        assert key.undispatched("a" * 20).is_success
        return batch(db)

    monkeypatch.setattr(pausing, "batch", handing_back_first)
    assert (site.cli("pause").exit_code, site.cli("resume").exit_code) == (0, 0)
    assert key.confirms(approved) == "CONFIRMATION_REQUIRED"


@sqlite_only
def test_the_operators_pause_reads_only_the_writes_that_may_yet_run(site, ada):
    Trader.with_key(ada).ask()
    with statements_of(site) as statements, site.node.session() as db:
        pausing.pause_writes(db, None, site.clock())
    with site.node.engine.connect() as db:
        plans = [
            step.detail
            for query, parameters in statements
            if query.startswith("SELECT") and "FROM writes" in query
            for step in db.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", parameters)
            if " writes " in step.detail
        ]
    scans = [step for step in plans if step.startswith("SCAN")]
    assert plans
    assert all(step.endswith(("ix_writes_open", "ix_writes_without_outcome")) for step in scans)


def test_a_server_that_never_asks_about_writes_is_given_no_scope_that_writes(site, ada):
    key = Trader.with_key(ada, site.add_resource("https://plain.example.com/mcp"))
    pause(site, key)
    assert key.resource.introspect(key.token).json()["scope"] == "mcp:read"
    resume(site, key)
    assert key.resource.introspect(key.token).json()["scope"] == "mcp:read mcp:trade"


@sqlite_only
def test_a_pause_does_not_bind_the_next_owner_and_is_erased_with_its_account(site, ada):
    key, bob = Trader.unattended(ada), site.sign_in("bob@example.com")
    pause(site, key)
    site.cli("agent", "transfer", key.agent_id, "--to", "email:bob@example.com")
    assert Trader.unattended(bob, agent_id=key.agent_id).tries() == "run"
    ada.form(ada.get("/account/delete"), "Delete my account").submit()
    assert count(site, Pause) == 0
