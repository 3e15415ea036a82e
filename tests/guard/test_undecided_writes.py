"""Behind either host, a write that authsrv turns away tells the client what to do next."""

import pytest

from authsrv.core.errors import TooMany, Unavailable
from authsrv.domain import resource_calls
from authsrv.domain.writes.write_request import Holder
from authsrv.guard.policy import authority
from tests.support.mcp import verdict


@pytest.mark.parametrize(
    ("fault", "status"),
    [(Unavailable("The agents API did not answer."), 503), (TooMany("Wait.", 7), 429)],
)
def test_a_write_that_cannot_be_decided_now_is_to_be_tried_later(shop, monkeypatch, fault, status):
    def refuse(*arguments):
        raise fault

    key = shop.connect("key", confirm="never", daily=100)
    monkeypatch.setattr(authority, "_ASK_PAUSES", ())
    monkeypatch.setattr(resource_calls, "decide", refuse)
    refused = shop.call(key.token, "pay", {"usd": 1})
    assert (refused.status_code, shop.ran(key)) == (status, [])
    assert refused.headers["Retry-After"] == {429: "7", 503: "5"}[status]
    assert verdict(shop.call(key.token, "read")) == "ok"


def test_a_revoke_between_the_tokens_check_and_the_write_is_challenged(shop, monkeypatch):
    key = shop.connect("key", confirm="never", daily=100)
    decide = resource_calls.decide

    def revoke_first(node, db, resource_id, *more):
        resource_calls.revoke_connection(db, resource_id, Holder(token=key.token), node.clock())
        return decide(node, db, resource_id, *more)

    monkeypatch.setattr(resource_calls, "decide", revoke_first)
    assert (verdict(shop.call(key.token, "pay", {"usd": 1})), shop.ran(key)) == (401, [])
