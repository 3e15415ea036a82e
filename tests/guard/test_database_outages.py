"""Behind either host, a database that fails gives a 503, and each write is still stated truly."""

import sqlite3

import pytest
from sqlalchemy.exc import OperationalError

from authsrv.domain import resource_calls
from authsrv.domain.writes import outcomes
from authsrv.guard.policy import authority
from authsrv.server.lookups import Lookups
from tests.support.mcp import verdict
from tests.support.site import eventually

ROUTES = ["/mcp", "/tool"]


def fail(*arguments, **named):
    raise OperationalError("SELECT", {}, sqlite3.OperationalError("disk I/O error"))


def remaining(shop, holder):
    return shop.use(holder.token, "pay", usd=1000)["remainingUsd"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_token_that_cannot_be_looked_up_signs_nobody_out(shop, route, monkeypatch):
    app = shop.connect("app")
    monkeypatch.setattr(Lookups, "_read", fail)
    refused = shop.call(app.token, "read", route=route)
    assert (refused.status_code, shop.ran(app)) == (503, [])
    assert "WWW-Authenticate" not in refused.headers
    assert verdict(shop.call(None, "public", route="/mcp/public")) == "ok"


@pytest.mark.parametrize("route", ROUTES)
def test_a_decision_that_was_stored_but_never_heard_is_undone(shop, route, monkeypatch):
    app, decide = shop.connect("app", daily=100), resource_calls.decide
    asked = shop.use(app.token, "pay", usd=60)
    shop.approve(asked["approvalUrl"])
    call = {"usd": 60, "confirmationToken": asked["confirmationToken"]}

    def commit_and_fail(node, db, *more):
        assert decide(node, db, *more).status == "run"
        db.commit()
        fail()

    with monkeypatch.context() as patch:
        patch.setattr(authority, "_ASK_PAUSES", (0,))
        patch.setattr(resource_calls, "decide", commit_and_fail)
        assert (verdict(shop.call(app.token, "pay", call, route=route)), shop.ran(app)) == (503, [])
    assert remaining(shop, app) == "100.00"
    retries = [verdict(shop.call(app.token, "pay", call, route=route)) for _ in range(2)]
    assert (retries, shop.ran(app), remaining(shop, app)) == (
        ["ok", "ALREADY_RAN"],
        ["pay"],
        "40.00",
    )


def test_an_outcome_that_cannot_be_stored_yet_is_stored_later(shop, monkeypatch):
    key = shop.connect("key", confirm="never", daily=100)
    with monkeypatch.context() as patch:
        patch.setattr(authority, "_REPORT_SECONDS", 0.05)
        patch.setattr(outcomes, "get_write", fail)
        assert shop.use(key.token, "pay", usd=100, then="back out")["code"] == "VENUE_CLOSED"
        assert remaining(shop, key) == "0.00"
    eventually(lambda: remaining(shop, key) == "100.00")
