"""Choosing and creating agents that are kept in the operator's API or in a registry."""

import pytest

from authsrv.domain.agents.agents import GONE
from authsrv.domain.ownership import picker
from authsrv.domain.ownership.agents_api import AgentsApi
from tests.support.actors import words
from tests.support.chain import Key
from tests.support.markets import OnChain, OperatorsApi, state
from tests.support.marks import both_databases, sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def api():
    with OperatorsApi() as running:
        yield running


@both_databases
def test_agents_are_listed_and_created_in_the_operators_api(api, make_site):
    site = api.open(make_site)
    app, bob = site.register(), api.bob()
    assert "Atlas" in words(app.authorize(api.ada))
    empty = words(app.authorize(bob))
    assert "Atlas" not in empty
    assert "Already have agents? Link your usual sign-in" in empty

    connected = app.connect(bob, agent_name="Borealis")
    created = api.agents[connected.agent_id]
    assert created == {"name": "Borealis", "owners": ["email:bob@example.com"]}
    refused = bob.approve(app.authorize(bob), agent_name="Borealis")
    assert "You already have an agent named Borealis." in words(refused)
    for agent_id in (api.agent_id, "missing", "a\0b", "eip155:1:0x0:0"):
        assert bob.approve(app.authorize(bob), agent_id=agent_id).status_code in (400, 404)


def test_an_agent_is_not_offered_if_choosing_it_would_create_another(api, make_site):
    site = api.open(make_site)
    api.put("new", "email:ada@example.com", name="Borealis")
    offered = words(site.register().authorize(api.ada))
    assert ("Atlas" in offered, "Borealis" in offered) == (True, False)


def test_an_agent_is_renamed_in_the_operators_api_and_never_here(api, make_site):
    site = api.open(make_site)
    ada, key = api.ada, api.key()
    for action in ("rename", "archive"):
        refused = ada.post(f"/agents/{action}", agent_id=api.agent_id, name="Mine")
        assert "kept elsewhere" in words(refused)

    api.agents[api.agent_id]["name"] = "Borealis"
    assert "Borealis" in words(ada.get("/agents"))
    assert site.resource.introspect(key).json()["agent_name"] == "Borealis"

    bob = api.bob()
    api.sell(bob)
    api.agents[api.agent_id]["name"] = "Bob's secret"
    bob.get("/agents")
    api.key(bob)
    assert "secret" not in words(ada.get("/connections"))


def test_consent_waits_out_an_outage_of_the_operators_api(api, make_site):
    site = api.open(make_site)
    app, ada = site.register(), api.ada
    api.key()
    with api.down():
        page = app.authorize(ada)
        assert "could not load" in words(page)
        assert ada.approve(page, agent_id=api.agent_id).status_code == 503
        assert ada.approve(page, agent_name="Borealis").status_code == 503
    assert ada.approve(page, agent_id=api.agent_id).is_redirect


def test_a_backend_that_is_slow_to_know_its_new_agent_is_waited_for(api, make_site, monkeypatch):
    site = api.open(make_site)
    real, lagging = AgentsApi.owners, [{}, GONE]

    def owners(backend, ids, expected):
        if not lagging:
            return real(backend, ids, expected)
        return dict.fromkeys(ids, GONE) if lagging.pop() is GONE else {}

    monkeypatch.setattr(AgentsApi, "owners", owners)
    assert state(site, api.ada.create_key(agent_name="Borealis")) == "active"

    lagging += [GONE] * 1000
    monkeypatch.setattr(picker, "CATCH_UP", 0.1)
    late = api.ada.post("/agents", agent_name="Cassini")
    assert late.status_code == 503
    assert "“Cassini” was created, but is not ready yet" in words(late)


@both_databases
def test_a_local_agent_is_listed_once_and_moves_to_the_api_when_it_is_chosen(api, make_site):
    before = make_site()
    ours = before.register().connect(before.sign_in("bob@example.com"))
    site, bob = api.open(make_site), api.bob()
    site.resource = before.resource
    assert bob.create_key(agent_id=ours.agent_id)
    assert api.ada.post("/keys/new", label="Script", agent_id=ours.agent_id).status_code == 404
    api.put(ours.agent_id, "email:bob@example.com")
    assert bob.get("/keys/new").text.count(f'value="{ours.agent_id}"') == 1
    assert bob.create_key(agent_id=ours.agent_id)
    assert [agent["source"] for agent in site.records("agent", "list")] == ["api"]
    assert before.resource.introspect(ours.access).status_code == 503  # it lacks the setting


def test_a_registrys_agent_is_added_by_its_number_beside_the_others(api, chain, make_site):
    market = OnChain(chain)
    market.open(make_site, **api.settings)
    ada = market.ada
    api.put("7", "email:ada@example.com")
    market.registry.mint(Key().address, 1)
    for typed, message in [("1", "not owned by"), ("2", "not owned by"), ("one", "digits only")]:
        assert message in words(ada.post("/agents/add", registry_id=typed))
    page = words(ada.post("/agents/add", registry_id=" #0 "))
    assert "Agent #0" in page
    assert "Atlas" in page
    assert "Agent #1" not in page
