"""A connection's page: what it can do, and its one form."""

import re

import pytest
from sqlalchemy import delete

from authsrv.domain.agents.models import Ownership
from tests.support.actors import words
from tests.support.marks import sqlite_only
from tests.support.passkeys import finish_step
from tests.support.writes import ASK, Trader, trading_site

pytestmark = sqlite_only


@pytest.fixture
def site(make_site):
    return trading_site(make_site)


def settings(trader):
    return trader.owner.form(trader.page(), "Save")


def test_it_opens_with_what_the_connection_can_do(ada, app):
    chat = Trader.with_app(
        ada, app, write_limit="50", daily_limit="200", ask_above="5", end_date="2027-01-15"
    )
    assert (
        "It can see Atlas's balances, and trade with its money. It can spend up to $50.00 per trade"
        " and $200.00 a day. It asks you on this site before each trade over $5.00."
        " Last day 15 January 2027."
    ) in words(chat.page())
    assert "01-16" not in words(chat.page())


def test_it_opens_after_the_agent_is_lost_and_before_the_connection_is_ended(site, ada, app):
    chat = Trader.with_app(ada, app)
    with site.node.session.begin() as db:
        db.execute(delete(Ownership))
    assert chat.page().status_code == 200


def test_one_save_changes_name_access_and_limits(site, ada, app):
    chat = Trader.with_app(ada, app, daily_limit="200")
    assert 'name="daily_limit"' not in chat.page().text
    page = settings(chat).submit(label=" Work  laptop", scope="mcp:read", write_limit="5")
    assert "It cannot trade." in words(page)
    assert chat.tries() == "INSUFFICIENT_SCOPE"
    assert "Work laptop" in words(ada.get("/connections", q="laptop"))
    assert f'name="replace" value="{chat.id}"' in site.register().authorize(ada).text

    site.clock.advance(minutes=11)
    asked = settings(chat).submit(label="Home", scope="mcp:trade", write_limit="20")
    assert "from Read only to Read and trade Most per trade from $5.00 to $20.00" in words(asked)
    assert "Home" not in words(chat.page())
    assert "Home" in words(finish_step(ada, asked))
    assert [chat.tries("20"), chat.tries("21")] == [ASK, "POLICY_BLOCKED"]


@pytest.mark.parametrize(
    ("field", "typed", "message"),
    [
        ("write_limit", {"write_limit": "1k"}, "dollars and cents"),
        ("label", {"label": " "}, "Enter a name"),
        ("tools", {"allow": "some"}, "Choose at least one action"),
        ("daily_limit", {"confirm": "chat"}, "Set a daily limit"),
    ],
)
def test_an_error_is_at_its_field_and_nothing_is_saved(ada, field, typed, message):
    key = Trader.with_key(ada)
    page = settings(key).submit(scope="mcp:read", **typed)
    assert page.status_code == 400
    assert message in re.search(rf'id="{field}-error">(.*?)</p>', page.text)[1]
    assert re.search(rf'name="{field}"[^>]* aria-describedby="{field}-error" autofocus', page.text)
    assert key.tries() == ASK


def test_every_link_works_after_a_refused_form(ada):
    key = Trader.unattended(ada)
    key.ask()
    refused = key.save(write_limit="1k")
    links = {
        refused.url.join(href) for href in re.findall(r'<a [^>]*href="([^#].*?)"', refused.text)
    }
    assert {ada.get(link).status_code for link in links} == {200}


def test_only_those_i_choose_needs_one_for_a_new_connection_too(ada, app):
    none = {"scope": "mcp:trade", "allow": "some"}
    for page in (
        ada.approve(app.authorize(ada), **none),
        ada.post("/keys/new", label="Script", agent_id="new", agent_name="Atlas", **none),
    ):
        assert (page.status_code, "Choose at least one" in words(page)) == (400, True)
    assert "You have no agent yet" in words(ada.get("/agents"))
