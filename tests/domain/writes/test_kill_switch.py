"""The operator pausing every write."""

import pytest

from tests.support.actors import words
from tests.support.admin import Admin, fault
from tests.support.marks import sqlite_only
from tests.support.writes import ASK, Trader

PAUSED = "WRITES_PAUSED"


@pytest.fixture
def two(site, ada):
    """An unattended key at each of two servers."""
    second = site.add_resource("https://second.example.com/mcp")
    second.declare_writes()
    return Trader.unattended(ada), Trader.unattended(ada, resource=second)


def test_a_pause_stops_every_write_and_disconnects_nobody(site, ada, app):
    key, chat = Trader.unattended(ada), Trader.with_app(ada, app)
    approved = chat.approved()
    assert key.tries(attempt_id="a" * 20) == "run"
    assert site.cli("pause").exit_code == site.cli("pause").exit_code == 0

    later = site.add_resource("https://later.example.com/mcp")
    later.declare_writes()
    assert Trader.unattended(ada, resource=later).tries() == PAUSED
    assert {key.tries(), key.tries("500", exit=True), chat.confirms(approved)} == {PAUSED}
    assert key.tries(attempt_id="a" * 20) == PAUSED
    assert site.resource.introspect(key.token).json()["scope"] == "mcp:read mcp:trade"

    site.cli("resume")
    assert key.remaining() == "90.00"
    assert (key.tries(), chat.confirms(approved)) == ("run", ASK)
    kinds = [event["kind"] for event in Admin(site).get("/events")["events"]]
    assert [kind for kind in kinds if "writes." in kind] == ["writes.paused", "writes.resumed"]


@sqlite_only
def test_servers_are_paused_and_resumed_one_at_a_time(site, ada, two):
    first, second = two
    asks = Trader.with_key(ada, second.resource)
    approved = asks.approved()
    site.cli("pause", "--resource", f"{first.resource.url}/")
    assert (first.tries(), second.tries(), asks.confirms(approved)) == (PAUSED, "run", "run")
    assert [one["paused"] for one in site.records("resource", "list")] == [True, False]

    site.cli("pause")
    assert second.resource.url in site.cli("resume", "--resource", first.resource.url).output
    assert (first.tries(), second.tries()) == ("run", PAUSED)
    site.cli("resume")
    assert second.tries() == "run"


def test_a_server_that_never_asks_about_writes_is_given_no_scope_that_writes(site, ada):
    key = Trader.with_key(ada, site.add_resource("https://plain.example.com/mcp"))
    site.cli("pause")
    assert key.resource.introspect(key.token).json()["scope"] == "mcp:read"
    site.cli("resume")
    assert key.resource.introspect(key.token).json()["scope"] == "mcp:read mcp:trade"


@sqlite_only
def test_the_admin_api_pauses_and_resumes(site, two):
    (first, second), admin = two, Admin(site)
    reader = Admin(site, "reader", "--read-only")
    assert reader.call("POST", "/pause", {}).status_code == 403
    for wrong in ("https://nowhere.example.com", ""):
        assert fault(admin.call("POST", "/pause", {"resource": wrong}))[1] == "resource"
    assert reader.get("/pause") == {"paused": []}

    assert admin.post("/pause", resource=second.resource.url) == {"paused": [second.resource.url]}
    assert (first.tries(), second.tries()) == ("run", PAUSED)
    assert len(admin.ok("POST", "/pause")["paused"]) == 2
    assert admin.post("/resume") == {"paused": []}
    events = [one for one in admin.get("/events")["events"] if one["kind"].startswith("writes.")]
    assert [one["admin_token"] for one in events] == ["backend"] * 3


@sqlite_only
def test_pages_say_so_while_writes_are_paused(site, ada):
    key = Trader.unattended(ada)
    paths = "/connections", f"/connections/{key.id}", "/agents", "/approvals"
    notice = "authsrv has paused trading for everyone at mcp.example.com."
    site.cli("pause")
    assert all(notice in words(ada.get(path)) for path in paths)
    site.cli("resume")
    assert "paused" not in words(ada.get("/connections"))
