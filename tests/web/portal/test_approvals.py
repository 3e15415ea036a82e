import html
import json
import re
from functools import partial

import pytest

from tests.support.actors import query_of, words
from tests.support.marks import sqlite_only
from tests.support.writes import ASK, Trader, trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site)


def waiting(person, **query):
    return re.findall(r'href="/approvals/(wrt_\w+)"', person.get("/approvals", **query).text)


@sqlite_only
def test_the_page_shows_what_will_run_and_text_stays_text(ada, app):
    chat = Trader.with_app(ada, app)
    arguments = {"to": "</pre><script>", "nаme": "a\u202eb", "wei": 10**30, "legs": [{"x": 0.1}]}
    asked = chat.ask("1234.5", arguments=arguments, summary="Pay <img src=x>", action="withdraw")
    page = ada.get(asked["approval_url"])
    for shown in "Chat", "Atlas", "Pay <img src=x>", "$1,234.50", "withdraw", "Reject":
        assert shown in words(page)
    assert "<img src=x>" not in page.text
    assert asked["confirmation_token"] not in page.text
    exact = html.unescape(re.search(r"<pre[^>]*>(.*?)</pre>", page.text, re.S)[1])
    assert json.loads(exact) == arguments
    assert exact.isascii()
    assert "Amount unknown" in words(ada.get(chat.ask(None)["approval_url"]))


def test_only_the_owners_own_form_approves(site, ada):
    key = Trader.with_key(ada)
    asked = key.ask()
    url, bob = asked["approval_url"], site.sign_in("bob@example.com")

    assert query_of(site.person().get(url).url)["next"] == f"/approvals/{asked['write_id']}"
    site.http.post(url, data={"decision": "allow"}, auth=site.resource.auth)
    site.http.post(
        url, data={"decision": "allow"}, headers={"Authorization": f"Bearer {key.token}"}
    )
    ada.get(url, decision="allow")
    assert ada.post(url, decision="allow", csrf_token=None).status_code == 400
    for decision in None, "yes", ["allow", "deny"]:
        assert ada.post(url, decision=decision).status_code == 400
    for visit in bob.get, partial(bob.post, decision="allow"), partial(bob.post, decision="deny"):
        page = visit(url)
        assert (page.status_code, words(page)) == (404, words(visit("/approvals/wrt_0")))
    assert (waiting(bob), key.confirms(asked)) == ([], ASK)


def test_a_rejection_is_final_and_an_approval_can_be_taken_back_until_it_runs(ada):
    key = Trader.with_key(ada)
    for asked in key.ask(), key.approved():
        assert "Nothing ran" in words(key.decide(asked, "deny"))
        assert key.decide(asked).status_code == 409
        assert key.confirms(asked) == "CONFIRMATION_REJECTED"

    asked = key.approved(arguments={})
    key.repeat(asked, arguments={})
    late = key.decide(asked, "deny")
    assert late.status_code == 409
    assert "already started" in words(late)


@sqlite_only
def test_the_page_says_what_became_of_the_request(site, ada):
    key = Trader.with_key(ada)

    def says(asked):
        page = ada.get(asked["approval_url"])
        assert 'value="allow"' not in page.text
        return words(page)

    for outcome, text in ("succeeded", "has run"), ("failed", "It failed"), ("not_run", "nothing"):
        asked = key.approved()
        key.repeat(asked)
        assert "Started" in says(asked)
        key.report(asked, outcome)
        assert text in says(asked)
    lapsed = key.ask()
    site.clock.advance(minutes=10)
    assert "has expired" in says(lapsed)
    orphan = key.ask()
    key.post("revoke")
    assert key.decide(orphan).status_code == 409
    assert "has ended" in says(orphan)


def test_a_request_never_says_that_nothing_ran_once_its_renewal_has(ada):
    key = Trader.with_key(ada)
    first = key.approved("10")
    renewed, spare = key.repeat(first, "11"), key.repeat(first, "11")
    key.decide(renewed)
    assert key.confirms(renewed, "11") == "run"
    key.report(renewed, "succeeded")
    for asked in first, spare:
        for page in ada.get(asked["approval_url"]), key.decide(asked), key.decide(asked, "deny"):
            assert "This has run. You can close this page. $11.00" in words(page)
        assert page.status_code == 409


def test_the_list_holds_only_what_waits_for_an_answer_here(site, ada):
    assert "Nothing is waiting" in words(ada.get("/approvals"))
    key, revoked = Trader.with_key(ada), Trader.with_key(ada)
    in_chat = Trader.with_key(ada, confirm="chat", daily_limit="100")
    key.ask()
    site.clock.advance(minutes=10)
    key.approved(), key.decide(key.ask(arguments={}), "deny"), revoked.ask(), revoked.post("revoke")
    assert in_chat.decide(in_chat.ask()).status_code == 404

    asked = []
    for number in range(27):
        site.clock.advance(seconds=1)
        asked.insert(0, key.ask(arguments={"n": number})["write_id"])
    assert (waiting(ada), waiting(ada, page=2)) == (asked[:25], asked[25:])
    assert re.search(r"\b27 \w+ (are )?waiting", words(ada.get("/connections")))
