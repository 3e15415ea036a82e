"""What is particular to a registry: depth, reorganisations, lagging RPCs and contract wallets."""

import asyncio

import httpx2
import pytest
from eth_utils import to_checksum_address
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from authsrv.demo.server import create_app
from authsrv.domain.ownership.erc721 import DEPTH
from authsrv.server.jobs import run_if_due
from tests.guard.harness import Authority
from tests.support.actors import Resource, words
from tests.support.chain import Key, anvil, overriding, rpc_server
from tests.support.markets import endings, state
from tests.support.marks import sqlite_only


@sqlite_only
def test_a_real_transfer_ends_the_access_of_the_official_client(on_chain, make_site):
    site = on_chain.open(make_site, listen=True, resource=None)
    statuses = []

    async def note(response):
        statuses.append(response.status_code)

    async def use_then_sell(url, token):
        async with (
            httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {token}"},
                event_hooks={"response": [note]},
                trust_env=False,
            ) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            assert not (await client.call_tool("get_portfolio")).is_error
            on_chain.registry.transfer(Key().address, 0)
            on_chain.chain.mine(DEPTH)
            assert run_if_due(site.node, "sweep")
            with pytest.raises(MCPError):
                await client.call_tool("get_portfolio")
            assert statuses[-1] == 401

    with Authority(site).deploy(create_app) as server:
        config = server.config
        site.resource = Resource(site, config.resource, config.client_id, config.client_secret)
        connected = site.register().connect(on_chain.ada, agent_id="registry", registry_id="#0")
        assert connected.agent_id == on_chain.agent_id
        asyncio.run(use_then_sell(config.resource, connected.access))
    assert endings(site) == {"owner_changed": 1}


def test_a_sale_pauses_access_at_the_head_and_ends_it_once_deep(on_chain, make_site, chain):
    site = on_chain.open(make_site)
    key, bob = on_chain.key(), on_chain.bob()
    before = chain.rpc("evm_snapshot")
    on_chain.sell(bob, blocks=0)
    checksummed = f"eip155:{chain.id}:{to_checksum_address(on_chain.registry.address)}:0"
    assert site.resource.api(f"/agents/{checksummed}/recheck").json() == {"ended": 0}
    assert "Paused" in words(on_chain.ada.get("/connections"))
    assert state(site, key) == "paused"
    assert site.records("sweep")["changing_hands"] == 1

    chain.rpc("evm_revert", before)
    assert state(site, key) == "active"

    on_chain.sell(bob, blocks=DEPTH - 1)
    bobs = on_chain.key(bob)
    assert (state(site, key), state(site, bobs)) == ("paused", "active")
    chain.mine()
    assert (state(site, key), state(site, bobs)) == ("ended", "active")


def test_a_sale_is_reported_by_any_spelling_that_makes_a_key(on_chain, make_site):
    site = on_chain.open(make_site)
    key = on_chain.key()
    on_chain.sell(on_chain.bob())
    assert site.resource.api(f"/agents/{on_chain.agent_id}00/recheck").json() == {"ended": 1}
    assert state(site, key) == "ended"


@sqlite_only
def test_a_sold_agent_with_no_connection_leaves_the_sellers_list(on_chain, make_site):
    site = on_chain.open(make_site)
    on_chain.ada.post("/agents/add", registry_id=0)
    site.clock.advance(hours=1)
    assert "#0" in words(on_chain.ada.get("/agents"))

    on_chain.sell(on_chain.bob())
    site.clock.advance(hours=1)
    assert "#0" not in words(on_chain.ada.get("/agents"))


@sqlite_only
def test_a_burnt_agent_is_gone(on_chain, make_site, chain):
    on_chain.open(make_site)
    on_chain.key()
    on_chain.registry.burn(0)
    chain.mine(DEPTH)
    assert on_chain.report_sale().json() == {"ended": 1}
    assert "The agent no longer exists." in words(on_chain.ada.get("/connections"))


@sqlite_only
def test_an_rpc_that_has_not_seen_the_purchase_only_pauses_the_buyer(on_chain, make_site, chain):
    stuck_at = None

    def behind(request):
        if stuck_at and request["method"] == "eth_blockNumber":
            return {"result": stuck_at}
        if stuck_at and request["params"][-1:] == ["latest"]:
            request["params"][-1] = stuck_at
        return None

    with rpc_server(overriding(chain, behind)) as url:
        site = on_chain.open(make_site, rpc_urls={chain.id: url})
        bob, before = on_chain.bob(), chain.rpc("eth_blockNumber")
        on_chain.sell(bob, blocks=100)
        key = on_chain.key(bob)
        stuck_at = before
        assert on_chain.report_sale().json() == {"ended": 0}
        assert run_if_due(site.node, "sweep")
        assert state(site, key) == "paused"
        stuck_at = None
        assert state(site, key) == "active"


@sqlite_only
def test_an_rpc_that_fails_or_serves_another_chain_revokes_nothing(on_chain, make_site, chain):
    faults = {}
    with rpc_server(overriding(chain, lambda request: faults.get(request["method"]))) as url:
        site = on_chain.open(make_site, rpc_urls={chain.id: url})
        key = on_chain.key()
        for method, fault in [
            ("eth_chainId", {"result": "0x1"}),
            ("eth_call", {"result": "0x"}),
            ("eth_call", {"error": {"code": -32005, "message": "rate limit"}}),
            ("eth_call", {"error": {"code": 3, "message": "execution reverted: paused"}}),
        ]:
            faults[method] = fault
            site.clock.advance(minutes=60)
            assert run_if_due(site.node, "sweep")
            assert state(site, key) == "paused"
            faults.clear()
            assert state(site, key) == "active"


@sqlite_only
def test_a_contract_wallet_owns_only_if_it_was_proved_on_the_registrys_chain(
    on_chain, make_site, chain
):
    with anvil(chain.id + 1) as other:
        site = make_site(**on_chain.settings | {"rpc_urls": chain.rpc_urls | other.rpc_urls})
        for token, (home, status) in enumerate([(chain, 200), (other, 400)]):
            wallet, person = home.smart_wallet(deployed=True), site.person()
            on_chain.registry.mint(wallet.address, token)
            assert person.sign_in_with_wallet(wallet, home.id).is_success
            assert person.post("/agents/add", registry_id=token).status_code == status
