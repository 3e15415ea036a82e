from functools import partial
from unittest.mock import Mock

import pytest
from sqlalchemy import select, update

from authsrv.core.events import Event
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.models import Connection
from authsrv.domain.ownership.agents_api import AgentsApi
from authsrv.domain.ownership.sweep import Sweep
from authsrv.server.jobs import run_if_due
from tests.support.crowd import agent_of, key_of
from tests.support.markets import endings, state
from tests.support.marks import pooled_too, sqlite_only
from tests.support.outbox import deliver
from tests.support.site import in_parallel


@pytest.fixture
def asked(monkeypatch):
    """The batches put to the operator's API, which hold ten agents each."""
    batches, real = [], AgentsApi.owners

    def owners(backend, ids, expected):
        batches.append(ids)
        return real(backend, ids, expected)

    monkeypatch.setattr(AgentsApi, "owners", owners)
    monkeypatch.setattr(AgentsApi, "batch_size", 10)
    return batches


def test_it_asks_in_batches_oldest_first_about_connected_agents_only(api, make_site, asked):
    site = api.open_to_crowd(make_site, 26)
    site.resource.api(f"/agents/{agent_of(0)}/recheck")
    site.resource.api("/connections/revoke", token=key_of(25))
    asked.clear()
    assert run_if_due(site.node, "sweep")
    assert [len(batch) for batch in asked] == [10, 10, 5]
    assert [agent for batch in asked for agent in batch] == [*map(agent_of, [*range(1, 25), 0])]


@sqlite_only
def test_one_failed_sweep_leaves_no_request_waiting_for_the_source(api, make_site):
    site = api.open_to_crowd(make_site, 1)
    assert run_if_due(site.node, "sweep")
    for _ in range(3):
        with api.down():
            site.clock.advance(minutes=20)
            assert run_if_due(site.node, "sweep")
            site.clock.advance(minutes=35)  # the next one is a quarter of an hour late
            assert state(site, key_of(0)) == "active"
        assert run_if_due(site.node, "sweep")


def test_a_source_that_hangs_is_left_and_the_next_sweep_starts_with_the_rest(
    api, make_site, asked, monkeypatch, caplog
):
    site = api.open_to_crowd(make_site, 40)
    with monkeypatch.context() as patch:
        patch.setattr(AgentsApi, "owners", lambda *_: site.clock.advance(seconds=40) or {})
        assert run_if_due(site.node, "sweep")
    assert "could not confirm the owners of 40 agents" in caplog.text
    site.clock.advance(minutes=20)
    assert run_if_due(site.node, "sweep")
    assert [batch[0] for batch in asked] == [*map(agent_of, [20, 30, 0, 10])]


@sqlite_only
def test_a_dry_run_leaves_a_source_that_hangs_too(api, make_site, asked, monkeypatch):
    site = api.open_to_crowd(make_site, 40)
    site.clock.advance(minutes=1)
    hanging = Mock(side_effect=lambda *_: site.clock.advance(seconds=40) or {})
    monkeypatch.setattr(AgentsApi, "owners", hanging)
    list(sweep := Sweep(site.node, site.clock(), dry_run=True))
    assert (hanging.call_count, +sweep.counts) == (2, {None: 40})


def test_a_crashed_sweep_is_resumed_by_another_node(api, make_site, asked):
    site = api.open_to_crowd(make_site, 30)
    other = make_site(clock=site.clock, **api.settings)
    api.sell_to_stranger(agent_of(0))

    def crash():
        raise MemoryError

    with pytest.raises(MemoryError):
        run_if_due(site.node, "sweep", crash)
    assert not run_if_due(other.node, "sweep")
    site.clock.advance(minutes=2)
    assert run_if_due(other.node, "sweep")
    assert [batch[0] for batch in asked[:3]] == [*map(agent_of, [0, 10, 20])]
    assert endings(site) == {"owner_changed": 1}


@pooled_too
def test_sweeps_at_once_end_and_announce_each_connection_once(api, make_site, asked):
    site = api.open_to_crowd(make_site, 100)
    for number in range(0, 100, 10):
        api.put(agent_of(number), "email:buyer@example.com")
    nodes = [make_site(clock=site.clock, **api.settings).node for _ in range(3)]
    sweeps = [Sweep(node, site.clock()) for node in nodes]
    in_parallel(*(partial(list, sweep) for sweep in sweeps))

    assert all(sweep.counts["owner"] == 90 for sweep in sweeps)
    assert endings(site) == {"owner_changed": 10}
    with site.node.session() as db:
        assert len(db.scalars(select(Event).filter_by(kind="connection.ended")).all()) == 10
    deliver(site)
    assert len(site.mailbox.messages) == 10


def test_a_sweep_reports_what_stayed_unknown_in_the_part_that_another_did(api, make_site):
    site = api.open_to_crowd(make_site, 3)
    started_at = site.clock()
    with api.down():
        assert run_if_due(site.node, "sweep")
    list(sweep := Sweep(site.node, started_at))
    assert sweep.counts == {None: 3}


def test_it_ends_connections_whose_owner_was_changed_by_sql(site, ada, app):
    site.sign_in("bob@example.com").create_key()
    connected = app.connect(ada)
    with site.node.session.begin() as db:
        bob = db.scalar(select(Connection.user_id).where(Connection.id != connected.id))
        db.execute(update(Ownership).values(user_id=bob))
    assert state(site, connected.access) == "ended"
    assert run_if_due(site.node, "sweep")
    assert endings(site) == {"owner_changed": 1}
