"""A source that suddenly disowns many agents pauses them. Nothing ends until it is believed."""

from collections import Counter

from authsrv.domain.agents.models import OwnershipStatus
from authsrv.domain.ownership.agents_api import AgentsApi
from authsrv.domain.ownership.statuses import is_suspect
from authsrv.domain.ownership.sweep import Sweep
from authsrv.server.jobs import run_if_due
from tests.support.crowd import agent_of, key_of
from tests.support.markets import endings, state
from tests.support.marks import sqlite_only


def test_a_large_share_is_at_least_ten_agents_and_over_a_fifth():
    def suspect(sold, gone, kept):
        counts = {
            OwnershipStatus.DISOWNED: sold,
            OwnershipStatus.GONE: gone,
            OwnershipStatus.OWNER: kept,
            None: 1000,
        }
        return is_suspect(Counter(counts))

    assert not suspect(9, 0, 0)
    assert suspect(5, 5, 39)
    assert not suspect(5, 5, 40)


def test_the_sweep_pauses_them_until_the_source_recovers(api, make_site, caplog):
    site = api.open_to_crowd(make_site, 30)
    backup = dict(api.agents)
    api.agents.clear()
    for _ in range(2):
        site.clock.advance(minutes=20)
        assert run_if_due(site.node, "sweep")
        assert state(site, key_of(0)) == "paused"
    assert "sweep --force" in caplog.text
    with api.down():  # even --force acts only on what the source says now
        assert site.cli("sweep", "--force").exit_code == 1
    assert not endings(site)

    api.agents.update(backup)
    api.sell_to_stranger(agent_of(1))
    assert state(site, key_of(0)) == "active"
    assert site.records("sweep")["confirmed"] == 29
    assert endings(site) == {"owner_changed": 1}
    assert len(site.mailbox.messages) == 1


@sqlite_only
def test_introspection_that_finds_them_one_by_one_ends_none(api, make_site, monkeypatch, caplog):
    monkeypatch.setattr(AgentsApi, "batch_size", 12)
    site = api.open_to_crowd(make_site, 30)
    backup = dict(api.agents)
    api.sell_to_stranger(*backup)
    site.clock.advance(minutes=60)
    assert {state(site, key_of(number)) for number in range(30)} == {"paused"}
    assert not endings(site)
    assert api.calls == {"/owners": 31}  # each agent, and one sample for them all
    assert caplog.text.count("sweep --force") == 1
    assert site.resource.api(f"/agents/{agent_of(29)}/recheck").json() == {"ended": 1}

    api.agents.update(backup)
    assert {state(site, key_of(number)) for number in range(29)} == {"active"}


@sqlite_only
def test_a_fault_that_spares_the_oldest_agents_is_seen_too(api, make_site, monkeypatch):
    monkeypatch.setattr(AgentsApi, "batch_size", 40)
    site = api.open_to_crowd(make_site, 120)
    for number in range(40, 120):
        api.sell_to_stranger(agent_of(number))
    site.clock.advance(minutes=60)
    assert state(site, key_of(119)) == "paused"


@sqlite_only
def test_introspection_ends_ordinary_sales_however_many_have_piled_up(api, make_site):
    site = api.open_to_crowd(make_site, 100)
    for number in range(12):
        api.put(agent_of(number), "email:buyer@example.com")
    site.clock.advance(minutes=60)
    assert {state(site, key_of(number)) for number in range(12)} == {"ended"}


@sqlite_only
def test_nothing_ends_while_the_source_cannot_be_cross_checked(api, make_site, monkeypatch):
    site = api.open_to_crowd(make_site, 30)
    api.sell_to_stranger(agent_of(0))
    site.clock.advance(minutes=60)
    real = AgentsApi.owners
    with monkeypatch.context() as patch:
        patch.setattr(
            AgentsApi, "owners", lambda me, ids, _: real(me, ids) if len(ids) == 1 else {}
        )
        assert state(site, key_of(0)) == "paused"
    site.clock.advance(minutes=1)
    assert state(site, key_of(0)) == "ended"


def test_a_source_that_is_broken_for_part_of_a_sweep_ends_nothing(api, make_site, monkeypatch):
    monkeypatch.setattr(AgentsApi, "batch_size", 10)
    site = api.open_to_crowd(make_site, 60)
    backup = dict(api.agents)

    def run(broken):
        """`broken` says, from the number of batches done, whether the source gives all away."""
        sweep, done = Sweep(site.node, site.clock()), 0
        steps = iter(sweep)
        while True:
            api.agents.update(backup)
            if broken(done):
                api.sell_to_stranger(*backup)
            if next(steps, None) is None:
                return bool(sweep.held)
            done += 1

    # Each time it disowns a sixth of all, which alone is not a large share.
    assert not run(broken=lambda batches: batches == 0)
    assert run(broken=lambda batches: batches >= 5)
    assert not endings(site)
