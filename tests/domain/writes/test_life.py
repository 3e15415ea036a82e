"""One intended write is one request, runs once, and is counted only if it may have run."""

import json
from datetime import timedelta
from functools import partial

from sqlalchemy import select

from authsrv.domain.connections import manage
from authsrv.domain.connections.models import Connection
from authsrv.domain.upkeep import prune
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.states import is_in_state, state_of
from tests.support.actors import words
from tests.support.marks import pooled_too, sqlite_only
from tests.support.site import in_parallel
from tests.support.writes import ASK, OVER, Trader, verdict

FIRST, SECOND, THIRD = "1" * 16, "2" * 16, "3" * 16  # attempt ids


def page_of(trader, reply):
    return words(trader.owner.get(f"/approvals/{reply['write_id']}"))


def history(trader):
    events = map(json.loads, trader.owner.site.cli("events").stdout.splitlines())
    return [event["kind"][6:] for event in events if event["kind"].startswith("write.")]


def test_a_repeat_without_the_token_meets_the_open_request_and_runs_it_once(ada, app):
    chat = Trader.with_app(ada, app, daily_limit="100")
    asked = chat.ask()
    assert chat.ask() == asked
    chat.decide(asked)
    assert chat.ask() == {"status": "run", "write_id": asked["write_id"]}
    assert chat.confirms(asked) == "ALREADY_RAN"
    assert (history(chat), chat.remaining()) == (["asked", "approved", "started"], "90.00")


@pooled_too
def test_parallel_repeats_make_one_request_and_one_run(ada, app):
    chat = Trader.with_app(ada, app, daily_limit="100")
    [write_id] = {reply["write_id"] for reply in in_parallel(*[chat.ask] * 6)}
    chat.decide({"write_id": write_id})
    assert sorted(in_parallel(*[chat.tries] * 6)) == [ASK] * 5 + ["run"]
    assert chat.remaining() == "90.00"


@sqlite_only
def test_in_the_chat_a_repeat_without_the_token_is_no_yes(ada, app):
    chat = Trader.with_app(ada, app, confirm="chat", daily_limit="100")
    asked = chat.ask()
    assert chat.ask() == asked
    assert chat.confirms(asked) == "run"


@sqlite_only
def test_a_repeat_at_a_higher_price_replaces_the_request(ada, app):
    chat = Trader.with_app(ada, app)
    approved = chat.approved("10")
    dearer = chat.ask("20")
    assert chat.repeat(approved, "20") == dearer
    assert "A newer request" in page_of(chat, approved)
    listed = ada.get("/approvals").text
    assert [one["write_id"] in listed for one in (approved, dearer)] == [False, True]

    chat.decide(dearer)
    chat.decide(approved, "deny")  # in a tab that was left open
    assert chat.confirms(dearer, "20") == "CONFIRMATION_REJECTED"


@sqlite_only
def test_other_connections_other_keys_and_unattended_keys_are_not_merged(ada):
    key = Trader.with_key(ada)
    sibling = Trader.with_key(ada, agent_id=key.agent_id)
    unattended = Trader.unattended(ada)
    key.approved(idempotency_key="a")
    assert [sibling.tries(idempotency_key="a"), key.tries(idempotency_key="b")] == [ASK, ASK]
    assert key.tries(idempotency_key="a") == "run"
    assert [unattended.tries(), unattended.tries()] == ["run", "run"]


def test_for_ten_minutes_a_new_request_tells_of_the_identical_write_before_it(site, ada, app):
    chat = Trader.with_app(ada, app)
    ran = chat.repeat(chat.approved())
    chat.report(ran, "succeeded", detail="Order 7")
    site.clock.advance(minutes=9)
    again = chat.ask()
    earlier = {"write_id": ran["write_id"], "outcome": "succeeded", "detail": "Order 7"}
    assert earlier.items() <= again["earlier"].items()
    assert "An identical call" in again["message"]
    assert "the same thing 9 minutes ago" in page_of(chat, again)
    assert "earlier" not in chat.ask(arguments={})
    site.clock.advance(minutes=1)
    assert "earlier" not in chat.ask()


def test_only_the_attempt_that_got_run_gets_it_again_while_the_connection_is_good(ada):
    key = Trader.with_key(ada, daily_limit="10")
    asked = key.approved()
    ran = key.repeat(asked, attempt_id=FIRST)
    assert key.repeat(asked, attempt_id=FIRST) == ran
    assert key.confirms(asked, attempt_id=SECOND) == "ALREADY_RAN"
    assert key.tries(arguments={}, attempt_id=FIRST) == "ATTEMPT_INVALID"
    assert history(key).count("started") == 1
    key.save(scope="mcp:read")
    assert key.confirms(asked, attempt_id=FIRST) == "INSUFFICIENT_SCOPE"
    key.post("revoke")
    assert key.confirms(asked, attempt_id=FIRST) == "INVALID_TOKEN"


@sqlite_only
def test_an_attempt_does_not_get_run_again_after_its_outcome(ada):
    key = Trader.unattended(ada)
    key.report(key.ask(attempt_id=FIRST), "succeeded")
    assert (key.tries(attempt_id=FIRST), key.remaining()) == ("ALREADY_RAN", "90.00")
    assert key.undispatched(FIRST).status_code == 409


def test_an_undispatched_write_is_released_and_its_retry_runs_once(ada):
    key = Trader.with_key(ada, daily_limit="10")
    asked = key.approved()
    key.repeat(asked, attempt_id=FIRST)  # the reply is lost
    assert key.undispatched(FIRST).status_code == 204
    assert "Nothing has run yet" in page_of(key, asked)
    assert key.confirms(asked, attempt_id=FIRST) == "ATTEMPT_INVALID"
    assert key.confirms(asked, attempt_id=SECOND) == "run"
    assert key.undispatched(FIRST).status_code == 204  # the report, sent once more
    assert (key.confirms(asked, attempt_id=THIRD), key.remaining()) == ("ALREADY_RAN", "0.00")


@sqlite_only
def test_an_undispatched_write_gives_back_its_idempotency_key_or_its_yes_in_the_chat(ada):
    key = Trader.unattended(ada, "20")
    key.ask(attempt_id=FIRST, idempotency_key="a")
    key.undispatched(FIRST)
    assert key.tries(idempotency_key="a") == "run"
    key.change(confirm="chat")
    asked = key.ask()
    key.repeat(asked, attempt_id=SECOND)
    key.undispatched(SECOND)
    assert [key.tries(), key.confirms(asked)] == [ASK, "run"]


@pooled_too
def test_a_report_that_races_its_attempt_leaves_nothing_counted(site, ada):
    key = Trader.unattended(ada)
    key.undispatched(FIRST)
    assert key.tries(attempt_id=FIRST) == "ATTEMPT_INVALID"
    for number in range(8):
        attempt = f"{number:016}"
        in_parallel(partial(key.ask, attempt_id=attempt), partial(key.undispatched, attempt))
    assert key.remaining() == "100.00"

    key.ask(attempt_id=SECOND)
    other = site.add_resource("https://other.example.com/mcp")
    other.api("/writes/undispatched", attempt_id=SECOND)
    assert key.remaining() == "90.00"


@sqlite_only
def test_a_request_made_while_a_write_seemed_to_run_cannot_spend_twice(site, ada, app):
    chat = Trader.with_app(ada, app, daily_limit="100")
    chat.repeat(chat.approved(), attempt_id=FIRST)
    twin = chat.approved()
    chat.undispatched(FIRST)
    assert [chat.tries(), chat.confirms(twin), chat.remaining()] == ["run", "ALREADY_RAN", "90.00"]

    lost = chat.approved(arguments={})
    chat.repeat(lost, arguments={}, attempt_id=SECOND)
    site.clock.advance(seconds=1)
    chat.repeat(chat.approved(arguments={}), arguments={})
    chat.undispatched(SECOND)
    assert (chat.confirms(lost, arguments={}), chat.remaining()) == ("ALREADY_RAN", "80.00")


def test_silence_reads_unknown_stays_counted_and_takes_a_late_report(site, ada):
    key = Trader.with_key(ada, daily_limit="100")
    asked = key.approved()
    key.repeat(asked)
    site.clock.advance(minutes=10)
    assert (key.repeat(asked)["outcome"], key.remaining()) == ("unknown", "90.00")
    assert "Outcome unknown" in page_of(key, asked)
    assert key.report(asked, "not_run").status_code == 204
    assert (key.repeat(asked)["outcome"], key.remaining()) == ("not_run", "100.00")


def test_a_write_that_asks_a_question_continues_once_and_is_counted_once(ada):
    key = Trader.with_key(ada, daily_limit="30")
    sibling = Trader.with_key(ada, agent_id=key.agent_id)
    ran = key.repeat(key.approved("30"), "30", attempt_id=FIRST)
    answer = {"continues": FIRST, "attempt_id": SECOND}
    assert sibling.tries("30", **answer) == "CONFIRMATION_INVALID"
    assert key.tries("30", arguments={}, **answer) == "CONFIRMATION_INVALID"
    assert key.tries("31", **answer) == "CONFIRMATION_INVALID"
    assert [key.ask("30", **answer), key.ask("30", **answer)] == [ran, ran]
    assert key.tries("30", continues=FIRST, attempt_id=THIRD) == "ALREADY_RAN"
    assert key.undispatched(FIRST).status_code == 409

    key.undispatched(SECOND)  # the tool did ask its question, so the amount stays counted
    assert key.remaining() == "0.00"
    assert key.ask("30", continues=FIRST, attempt_id=THIRD) == ran
    assert history(key).count("started") == 1


def test_a_clock_that_was_briefly_ahead_extends_no_approval_and_blocks_no_spending(site, ada):
    key = Trader.unattended(ada)
    key.ask("30")
    site.clock.advance(hours=100)
    key.ask("60")
    approved = key.approved(None)
    site.clock.advance(hours=-100)
    assert (key.confirms(approved, None), key.tries("5"), key.tries("6")) == (ASK, "run", OVER)
    list(prune(site.node))
    site.clock.advance(hours=24)
    assert key.tries("100") == "run"


def test_a_clock_that_was_briefly_behind_frees_nothing(site, ada):
    key = Trader.unattended(ada)
    key.ask("60")
    for hours in -100, 100:
        site.clock.advance(hours=hours)
        list(prune(site.node))
        assert verdict(key.ask("41")) == OVER


def test_a_write_dated_ahead_counts_for_one_day_only(site, ada):
    key = Trader.unattended(ada)
    site.clock.advance(hours=25)
    key.ask("100")
    site.clock.advance(hours=-25)
    list(prune(site.node))
    assert key.tries("1") == OVER
    for hours, left in (23, "0.00"), (3, "100.00"), (22, "100.00"):
        site.clock.advance(hours=hours)
        assert key.ask("100.01")["remaining_usd"] == left


@sqlite_only
def test_rejecting_a_repeat_also_stops_the_write_that_is_released_later(site, ada, app):
    chat = Trader.with_app(ada, app)
    lost = chat.approved()
    chat.repeat(lost, attempt_id=FIRST)
    site.clock.advance(seconds=1)
    chat.decide(chat.ask(), "deny")
    chat.undispatched(FIRST)
    site.clock.advance(minutes=1)
    assert [chat.confirms(lost), chat.tries()] == ["CONFIRMATION_REJECTED", ASK]


@sqlite_only
def test_rejecting_a_renewal_covers_the_earlier_tokens(ada):
    key = Trader.with_key(ada)
    first = key.ask("10")
    key.decide(key.repeat(first, "20"), "deny")
    assert key.confirms(first, "20") == "CONFIRMATION_REJECTED"


@sqlite_only
def test_a_release_does_not_raise_the_amount_that_was_approved(ada):
    key = Trader.with_key(ada)
    asked = key.approved("100")
    key.repeat(asked, "101", attempt_id=FIRST)
    key.undispatched(FIRST)
    assert key.confirms(asked, "102") == ASK


def test_queries_and_loaded_rows_agree_on_each_state_at_any_time(site, ada):
    traders = [Trader.with_key(ada) for _ in range(3)]
    for key in traders:
        key.ask("1", arguments={"n": 1})
        key.approved("2", arguments={"n": 2})
        assert key.confirms(key.approved("3"), "3") == "run"
    revoked, lapsing, _ = (site.resource.introspect(key.token).json() for key in traders)
    start, seen = site.clock(), set()
    with site.node.session() as db:
        db.get(Connection, lapsing["connection_id"]).expires_at = start + timedelta(minutes=5)
        manage.revoke(db, revoked["sub"], start, Connection.id == revoked["connection_id"])
        db.commit()
        db.expire_all()
        writes = db.scalars(select(WriteRow)).all()
        for now in (start + timedelta(minutes=n) for n in (-60, 0, 5, 9, 10, 11)):
            loaded = {write.id: state_of(write, now) for write in writes}
            for state in WriteState:
                found = set(db.scalars(select(WriteRow.id).where(is_in_state(state, now))))
                assert found == {key for key in loaded if loaded[key] is state}, (state, now)
            seen.update(loaded.values())
    assert seen == {"pending", "approved", "running", "expired", "ended", "unknown"}
