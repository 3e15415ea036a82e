"""`Prefer: wait=N` in the JSON API."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from authsrv.guard.http.waiting import preferred_wait
from tests.support.marks import pooled_too, sqlite_only
from tests.support.site import eventually
from tests.support.waiting import waiting_calls
from tests.support.writes import ASK, Trader, trading_site, verdict


@pytest.fixture
def site(make_site):
    return trading_site(make_site, listen=True)


@pytest.fixture
def waiting():
    with waiting_calls() as write_ids:
        yield write_ids


def send(trader, path="", prefer="wait=30", node=None, **options):
    """Ask to write, or with a `path` read a write's state."""
    resource, http = trader.resource, (node or trader.owner.site).http
    options |= {"auth": (resource.client_id, resource.client_secret), "headers": {"Prefer": prefer}}
    if path:
        return http.get(f"/api/v1/writes/{path}", **options).json()
    call = {"tool": "place_order", "arguments": {"symbol": "ETH"}, "summary": "Buy ETH"}
    body = {"token": trader.token, "amount_usd": "10", **call}
    return http.post("/api/v1/writes", json=body, **options).json()


def flask_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("flask")}


@pooled_too
def test_calls_wait_on_one_node_for_an_approval_on_another(site, make_site, ada, waiting):
    other = make_site(listen=True, clock=site.clock, issuer=site.issuer, database_pool_size=4)
    key = Trader.with_key(ada)
    threads_before = flask_threads()
    with ThreadPoolExecutor(9) as pool:
        calls = []
        for count in range(1, 9):
            calls.append(pool.submit(send, key, node=other))
            eventually(lambda: len(waiting) == count)  # noqa: B023
        state = pool.submit(send, key, waiting[0], node=other)
        eventually(lambda: len(waiting) == 9 and not other.node.engine.pool.checkedout())
        assert len(flask_threads() - threads_before) < 8
        key.decide({"write_id": waiting[0]})
    assert sorted(verdict(call.result()) for call in calls) == ["ALREADY_RAN"] * 7 + ["run"]
    assert state.result()["state"] in ("approved", "running")


@sqlite_only
@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (lambda key, asked: key.decide(asked, "deny"), "CONFIRMATION_REJECTED"),
        (lambda key, asked: key.post("revoke"), "INVALID_TOKEN"),
        (lambda key, asked: key.owner.site.clock.advance(minutes=10), ASK),
    ],
)
def test_the_wait_ends_when_the_request_does(ada, waiting, ending, code):
    key = Trader.with_key(ada)
    asked = key.ask()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(send, key, timeout=10)
        eventually(lambda: waiting)
        ending(key, asked)
    assert verdict(call.result()) == code


@sqlite_only
def test_a_caller_that_has_gone_starts_nothing(ada, waiting):
    key = Trader.with_key(ada)
    asked = key.ask()

    def hang_up_once_waiting(event, _):
        if event == "http11.receive_response_headers.started":
            eventually(lambda: waiting)
            raise ConnectionAbortedError

    with pytest.raises(ConnectionAbortedError):
        send(key, extensions={"trace": hang_up_once_waiting})
    eventually(lambda: not waiting)
    key.decide(asked)
    assert send(key, asked["write_id"]) == {"state": "approved"}
    assert key.tries() == "run"


def test_a_cancellation_stops_only_the_call_that_was_waiting_then(site, ada):
    key, other = Trader.with_key(ada), Trader.with_key(ada)
    asked, others = key.approved(), other.approved()
    for _ in range(2):
        site.clock.advance(minutes=1)
        assert key.resource.api("/writes/cancelled", token=key.token, call_id="7").is_success
    site.clock.advance(seconds=10)
    assert key.confirms(asked, waited={"call_id": "7", "seconds": 10}) == "CALL_CANCELLED"
    assert other.confirms(others, waited={"call_id": "7", "seconds": 10}) == "run"
    site.clock.advance(seconds=5)  # as when the request is slow to reach its turn
    assert key.confirms(asked, waited={"call_id": "7", "seconds": 10}) == "CALL_CANCELLED"
    assert key.confirms(asked, waited={"call_id": "7", "seconds": 4}) == "run"


@sqlite_only
def test_nothing_waits_unless_the_owner_is_to_answer_on_the_site(site, ada, waiting):
    chat, key = Trader.with_key(ada, confirm="chat", daily_limit="100"), Trader.with_key(ada)
    assert [verdict(send(chat)), verdict(send(key, prefer="respond-async"))] == [ASK, ASK]
    key.repeat(key.approved())
    assert "earlier" in send(key)
    assert waiting.ever == 0
    stranger = Trader(ada, site.add_resource("https://other.example/mcp"), "", "", "")
    assert send(stranger, key.ask()["write_id"])["error"] == "not_found"


@sqlite_only
def test_a_wsgi_server_replies_at_once(make_site, waiting):
    key = Trader.with_key(trading_site(make_site).sign_in("ada@example.com"))
    asked = send(key)
    assert (send(key, asked["write_id"]), waiting.ever) == ({"state": "pending"}, 0)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("wait=10", 10),
        ('respond-async, Wait = "007"; x=y', 7),
        ("wait=" + "9" * 5000, 45),
        ("wait=0", 0),
        *[(header, None) for header in ("", "wait", "wait=-1", "wait=1.5", "await=3")],
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_preference_is_read_as_rfc_7240_writes_it(header, seconds):
    assert preferred_wait(header) == seconds
