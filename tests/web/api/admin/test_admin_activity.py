import json

from authsrv.core.events import Actor, EventKind, record
from tests.support.marks import postgres_only, sqlite_only
from tests.support.writes import Trader


def read_all(admin, name, after=0, **query):
    found = []
    while (page := admin.get(f"/{name}", after=after, **query))[name]:
        found, after = found + page[name], page["next"]
    assert page["next"] == after
    return found, after


@sqlite_only
def test_events_are_those_that_the_command_prints(site, ada, admin):
    Trader.unattended(ada).ask()
    printed = [json.loads(line) for line in site.cli("events").stdout.splitlines()]
    events, _ = read_all(admin, "events", limit=2)
    assert [{**one, "at": 0} for one in events] == [{**one, "at": 0} for one in printed]


def test_each_write_comes_once_and_again_when_it_changes(site, ada, admin):
    trader = Trader.with_key(ada)
    first, second = trader.approved("1"), trader.ask("2", arguments={"symbol": "BTC"})
    trader.report(trader.repeat(first, "1"), "succeeded", detail="Filled")
    writes, after = read_all(admin, "writes", limit=1)
    assert [(one["id"], one["state"], one["note"]) for one in writes] == [
        (second["write_id"], "pending", None),
        (first["write_id"], "succeeded", "Filled"),
    ]
    trader.decide(second, "deny")
    [again], _ = read_all(admin, "writes", after, user="ada@example.com")
    assert (again["id"], again["state"], again["amount_usd"]) == (
        second["write_id"],
        "rejected",
        "2.00",
    )


@postgres_only
def test_no_cursor_passes_an_event_that_has_yet_to_commit(site, ada, admin):
    trader = Trader.unattended(ada)
    _, after = read_all(admin, "events")
    with site.node.session.begin() as slow:
        record(slow, EventKind.SWEEP_FORCED, Actor.SYSTEM, site.clock())
        slow.flush()
        trader.ask()
        assert admin.get("/events", after=after) == {"events": [], "next": after}
        assert admin.get("/writes", after=after) == {"writes": [], "next": after}
    kinds = [event["kind"] for event in admin.get("/events", after=after)["events"]]
    assert kinds == ["sweep.forced", "write.started"]
    assert len(admin.get("/writes", after=after)["writes"]) == 1


def test_a_cursor_from_before_a_restore_misses_nothing_after_it(site, ada, admin):
    Trader.unattended(ada)
    _, newest = read_all(admin, "events")
    kept = newest + 50_000  # the reader has seen events that the backup lacks
    assert site.cli("user", "revoke-all", "--yes").exit_code == 0
    events, _ = read_all(admin, "events", kept)
    assert [event["kind"] for event in events] == ["everyone.revoked", "connection.ended"]
