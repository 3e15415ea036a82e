"""The promise, for each source: after a change of owner, access stops within the hour."""

from datetime import timedelta

import pytest

from authsrv.server.jobs import run_if_due
from tests.support.actors import words
from tests.support.markets import endings, state
from tests.support.marks import sqlite_only
from tests.support.smtp import text_of

# Each front and each database is met by every source.
both_fronts = pytest.mark.parametrize(
    ("database_url", "listen"),
    [("sqlite", False), ("postgresql", True)],
    ids=["flask-sqlite", "asgi-postgresql"],
    indirect=["database_url"],
)


@both_fronts
def test_with_the_sweep_running_a_sale_ends_access_that_nobody_is_using(market, make_site, listen):
    site = market.open(make_site, listen=listen)
    key, bob = market.key(), market.bob()
    assert run_if_due(site.node, "sweep")
    market.sell(bob)  # at the worst moment: just after a sweep
    sold_at = site.clock()
    while not endings(site):
        site.clock.advance(minutes=1)
        run_if_due(site.node, "sweep")
        assert site.clock() - sold_at < timedelta(minutes=22)

    assert endings(site) == {"owner_changed": 1}
    assert state(site, key) == "ended"
    assert "The agent changed owner." in words(market.ada.get("/connections"))
    assert "/connections" in text_of(site.mailbox.wait_for("ada@example.com", "has a new owner"))


@both_fronts
def test_with_the_sweep_stopped_a_sale_ends_access_within_the_hour(market, make_site, listen):
    site = market.open(make_site, listen=listen)
    key, bob = market.key(), market.bob()
    site.clock.advance(minutes=60)
    assert state(site, key) == "active"  # confirmed anew, so this is the worst moment
    market.sell(bob)
    site.clock.advance(minutes=59)
    site.resource.introspect(key)  # being used does not put the check off
    site.clock.advance(minutes=1)
    assert state(site, key) == "ended"
    assert endings(site) == {"owner_changed": 1}


def test_a_sale_stops_every_credential_and_a_sale_back_revives_none(market, make_site):
    site = market.open(make_site)
    ada, bob, app = market.ada, market.bob(), site.register()
    site.resource.declare_writes()
    connected = app.connect(ada, agent_id=market.agent_id, scope="mcp:trade")
    bearers = [connected.access, market.key(), ada.create_bootstrap_token(market.agent_id)]
    code = app.get_code(ada, agent_id=market.agent_id)
    pending = site.resource.write(connected.access).json()
    assert ada.post(f"/approvals/{pending['write_id']}", decision="allow").is_success

    for owner in (bob, ada):
        market.sell(owner)
        assert market.report_sale().status_code == 200
        assert state(site, market.key(owner)) == "active"

        assert [state(site, bearer) for bearer in bearers] == ["ended"] * 3
        assert app.redeem(code).json()["error"] == "invalid_grant"
        assert app.refresh(connected.refresh).json()["error"] == "invalid_grant"
        again = site.resource.write(
            connected.access, confirmation_token=pending["confirmation_token"]
        )
        assert again.json()["status"] == "refused"


def test_the_new_owner_inherits_nothing_and_sees_nothing_of_the_old(market, make_site):
    site = market.open(make_site)
    ada, bob = market.ada, market.bob()
    site.resource.declare_writes()
    trading = {"scope": "mcp:trade", "confirm": "never"}
    old = market.key(label="Ada's script", daily_limit="77", **trading)
    write = site.resource.write(old, "70", summary="Ada's trade").json()
    assert write["status"] == "run"
    old_id = site.resource.introspect(old).json()["connection_id"]

    market.sell(bob)
    new = market.key(bob, scope="mcp:trade")  # nothing has told authsrv but Bob's own arrival
    assert state(site, old) == "ended"
    new_id = site.resource.introspect(new).json()["connection_id"]
    for path in ("/connections", f"/connections/{new_id}", "/approvals", "/agents"):
        page = bob.get(path)
        assert page.status_code == 200
        assert not [secret for secret in ("Ada", "ada@", "$70", "$77") if secret in page.text]
    assert bob.get(f"/connections/{old_id}").status_code == 404
    assert bob.get(f"/approvals/{write['write_id']}").status_code == 404
    unattended = market.key(bob, daily_limit="20", **trading)
    assert site.resource.write(unattended, "20").json()["status"] == "run"

    assert market.agent_id not in ada.get("/agents").text
    assert "Ada's trade" in words(ada.get(f"/connections/{old_id}"))


@sqlite_only
def test_consent_checks_the_owner_as_of_now(market, make_site):
    site = market.open(make_site)
    app, bob = site.register(), market.bob()
    market.key()
    pages = [(person, app.authorize(person)) for person in (bob, market.ada)]
    for person, page in pages:
        refused = person.approve(page, agent_id=market.agent_id)
        assert refused.status_code in (400, 404), words(refused)
        market.sell(bob)
