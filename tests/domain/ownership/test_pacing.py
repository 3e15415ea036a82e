"""Sources are not asked once for each call, are left alone when they say so, and skip nobody."""

from datetime import timedelta
from email.utils import format_datetime

import pytest

from authsrv.domain.ownership import sources
from authsrv.domain.ownership.agents_api import AgentsApi
from authsrv.domain.ownership.erc721 import Erc721Registry
from authsrv.server.jobs import run_if_due
from tests.support.chain import rpc_server
from tests.support.crowd import agent_of, key_of
from tests.support.keys import import_keys, old_key
from tests.support.markets import state
from tests.support.marks import sqlite_only
from tests.support.writes import StoppedClock

pytestmark = sqlite_only


@pytest.fixture
def site(api, make_site):
    """Twenty agents, all last confirmed an hour ago."""
    site = api.open_to_crowd(make_site, 20, clock=StoppedClock())
    site.clock.advance(hours=1)
    return site


def test_a_failing_api_is_backed_off_and_tried_again(api, site):
    with api.answering(status=500):
        assert {state(site, key_of(number)) for number in range(20)} == {"paused"}
        assert api.calls == {"/owners": 3}
        for _ in range(60):
            site.clock.advance(seconds=2)
            state(site, key_of(0))
        assert 6 < api.calls["/owners"] < 12
    assert site.resource.api(f"/agents/{agent_of(1)}/recheck").status_code == 200
    site.clock.advance(seconds=30)
    assert state(site, key_of(0)) == "active"


@pytest.mark.parametrize("reply", ["gone", "unknown"])
def test_a_paused_agents_calls_neither_hammer_the_source_nor_hold_up_others(api, site, reply):
    for number in range(3):
        api.remove(agent_of(number)) if reply == "gone" else api.put(agent_of(number))
    assert {state(site, key_of(number % 3)) for number in range(30)} == {"paused"}
    assert api.calls == {"/owners": 9}
    assert state(site, key_of(3)) == "active"


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, True)])
def test_retry_after_is_honoured_by_every_caller(api, site, status, as_date):
    date = format_datetime(site.clock() + timedelta(seconds=300), usegmt=True)
    with api.answering(status=status, headers={"Retry-After": date if as_date else "300"}):
        assert state(site, key_of(0)) == "paused"
    site.clock.advance(seconds=299)
    assert state(site, key_of(1)) == "paused"
    assert site.resource.api(f"/agents/{agent_of(2)}/recheck").status_code == 503
    site.sign_in("user0@example.com").get("/agents")
    assert api.calls == {"/owners": 1}
    site.clock.advance(seconds=1)
    assert state(site, key_of(0)) == "active"


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "600"}])
def test_a_back_off_begun_under_a_wrong_clock_ends_when_it_comes_back(api, site, headers):
    site.clock.advance(hours=25)
    with api.answering(status=503, headers=headers):
        assert {state(site, key_of(0)) for _ in range(5)} == {"paused"}
    site.clock.advance(hours=-25)
    assert state(site, key_of(0)) == "active"


def test_a_sweep_leaves_a_failing_api_and_the_next_one_goes_on_from_there(api, site, monkeypatch):
    monkeypatch.setattr(AgentsApi, "batch_size", 2)
    with api.answering(status=500):
        assert run_if_due(site.node, "sweep")
    assert api.calls == {"/owners": 3}
    site.clock.advance(minutes=20)
    assert site.records("sweep")["confirmed"] == 20


class Rationed:
    """An RPC that answers so many calls in each period, and 429 to any request that is over."""

    def __init__(self, chain):
        self.chain, self.allowed, self.early = chain, None, 0

    def ration(self, clock, allowed, seconds):
        self.clock, self.allowed, self.period = clock, allowed, timedelta(seconds=seconds)
        self.until, self.left, self.refused = clock(), 0, False

    def __call__(self, payload):
        if self.allowed:
            if self.clock() >= self.until:
                self.until, self.left, self.refused = (
                    self.clock() + self.period,
                    self.allowed,
                    False,
                )
            self.early += self.refused
            self.left -= len(payload) if isinstance(payload, list) else 1
            if self.left < 0:
                self.refused = True
                return 429, {}, {"Retry-After": str(self.period.seconds)}
        return self.chain.relay(payload)


@pytest.mark.parametrize(("allowed", "seconds", "sweeps"), [(8, 1, 1), (10, 600, 3)])
def test_every_agent_is_reached_through_an_rpc_that_rations_calls(
    on_chain, make_site, monkeypatch, allowed, seconds, sweeps
):
    rpc = Rationed(on_chain.chain)
    monkeypatch.setattr(Erc721Registry, "batch_size", 4)
    with rpc_server(rpc) as url:
        site = on_chain.open(make_site, rpc_urls={on_chain.chain.id: url}, clock=StoppedClock())
        wallet, keys = on_chain.ada.wallet, [old_key() for _ in range(12)]
        for token in range(1, 12):
            on_chain.registry.mint(wallet.address, token)
        on_chain.chain.mine(6)
        rows = [(k, on_chain.registry.agent_id(n), wallet.identity) for n, k in enumerate(keys)]
        assert import_keys(site, rows).exit_code == 0

        monkeypatch.setattr(sources, "sleep", lambda s: site.clock.advance(seconds=s))
        rpc.ration(site.clock, allowed, seconds)
        site.clock.advance(hours=1)
        for _ in range(sweeps):
            site.clock.advance(minutes=20)
            assert run_if_due(site.node, "sweep")
    assert [state(site, key) for key in keys] == ["active"] * 12
    assert rpc.early == 0
