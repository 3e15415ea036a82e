"""An agent has one source, which follows the settings."""

from functools import partial

import pytest

from authsrv.domain.ownership.sweep import Sweep
from authsrv.server.jobs import run_if_due
from tests.support.keys import import_keys, old_key
from tests.support.markets import endings, events, restart, state
from tests.support.marks import pooled_too, sqlite_only
from tests.support.site import in_parallel

ADA, BOB = "email:ada@example.com", "email:bob@example.com"


@pytest.fixture
def key():
    return old_key()


@pytest.fixture
def before(make_site, key):
    """A site with no agents API, where Ada's imported key trades for agent 1042."""
    site = make_site()
    site.resource.declare_writes()
    terms = ["--confirm", "never", "--daily-limit", "100"]
    rows = [(key, "1042", ADA, "mcp:trade")]
    result = import_keys(site, rows, *terms, header="key,agent_id,owner,scope")
    assert result.exit_code == 0, result.output
    return site


@pytest.fixture
def site(api, before, make_site):
    api.site, api.agent_id = restart(before, make_site, **api.settings), "1042"
    return api.site


def sources(site):
    return {one["agent_id"]: one["source"] for one in site.records("agent", "list")}


NOTICES = {
    "introspection": lambda api, key: state(api.site, key),
    "write": lambda api, key: api.site.resource.write(key),
    "report": lambda api, key: api.report_sale(),
    "sweep": lambda api, key: run_if_due(api.site.node, "sweep"),
    "consent": lambda api, key: api.key(api.bob()),
    "import": lambda api, key: import_keys(api.site, [(old_key(), "1042", BOB)]),
    "transfer": lambda api, key: api.site.cli("agent", "transfer", "1042", "--to", ADA),
}


@sqlite_only
@pytest.mark.parametrize("notice", NOTICES)
def test_whatever_first_meets_an_agent_that_the_api_gives_to_bob_ends_adas_key(
    api, site, key, notice
):
    api.put("1042", BOB)
    NOTICES[notice](api, key)
    assert endings(site) == {"owner_changed": 1}
    assert state(site, key) == "ended"
    assert state(site, api.key(api.bob())) == "active"
    assert [event.detail for event in events(site, "agent.moved")] == [{"source": "api"}]


@pooled_too
def test_checks_that_race_move_an_agent_once(api, site, key):
    api.put("1042", BOB)
    sweeps = [partial(list, Sweep(site.node, site.clock())) for _ in range(2)]
    *_, seen = in_parallel(*sweeps, api.report_sale, partial(state, site, key))
    assert seen != "active"
    assert endings(site) == {"owner_changed": 1}
    assert len(events(site, "agent.moved")) == 1


def test_the_same_owner_keeps_everything_and_removing_the_setting_pauses(
    api, before, site, make_site, key
):
    assert restart(site, make_site).resource.write(key, "60").json()["status"] == "run"
    site = restart(site, make_site, **api.settings)
    api.put("1042", ADA)
    assert site.records("sweep", "--dry-run")["confirmed"] == 1
    assert sources(site) == {"1042": "database"}
    assert site.records("sweep")["confirmed"] == 1
    assert sources(site) == {"1042": "api"}
    assert site.resource.write(key, "41").json()["code"] == "POLICY_DAILY_LIMIT"
    assert site.sign_in("ada@example.com").get("/keys/new").text.count('value="1042"') == 1

    without = restart(site, make_site)
    assert state(without, key) == "paused"
    assert without.resource.write(key).status_code == 503
    assert without.cli("sweep").exit_code == 1
    assert without.cli("agent", "transfer", "1042", "--to", ADA).exit_code == 1
    assert sources(without) == {"1042": "api"}
    assert state(restart(without, make_site, **api.settings), key) == "active"


@pytest.mark.parametrize("owners", [{"1042": None}, {"1042": []}, {}])
@sqlite_only
def test_an_agent_stays_local_until_the_api_names_an_owner(api, site, key, owners):
    with api.answering({"owners": owners}):
        assert [state(site, key) for _ in range(5)] == ["active"] * 5
        assert api.calls == {"/owners": 1}
        assert api.report_sale().json() == {"ended": 0}
    assert sources(site) == {"1042": "database"}
    api.put("1042", BOB)
    site.clock.advance(minutes=60)
    assert state(site, key) == "ended"


@sqlite_only
def test_an_api_that_cannot_say_holds_up_imported_ids_but_not_those_made_here(
    api, before, make_site, key
):
    made_here = before.sign_in("cy@example.com").create_key()
    site = restart(before, make_site, **api.settings)
    for body, status in [({}, 500), ({"owners": {"1042": ["user:42"]}}, 200)]:
        with api.answering(body, status):
            assert {state(site, key) for _ in range(5)} == {"paused"}
            assert state(site, made_here) == "active"
        site.clock.advance(minutes=60)
    assert state(site, key) == "active"


@sqlite_only
def test_an_api_that_gives_most_local_agents_away_only_pauses_them(api, make_site):
    before, keys = make_site(), [old_key() for _ in range(12)]
    import_keys(before, [(key, str(number), ADA) for number, key in enumerate(keys)])
    site = restart(before, make_site, **api.settings)
    for number in range(12):
        api.put(str(number), "google:1")
    assert {state(site, key) for key in keys} == {"paused"}
    for number in range(12):
        api.put(str(number), ADA)
    assert {state(site, key) for key in keys} == {"active"}


@sqlite_only
def test_an_imported_id_that_only_looks_like_ours_is_paused_while_the_api_fails(api, make_site):
    before, key = make_site(), old_key()
    assert import_keys(before, [(key, "agt_1042", ADA)]).exit_code == 0
    site = restart(before, make_site, **api.settings)
    with api.answering({}, 500):
        assert site.resource.introspect(key).status_code == 503
