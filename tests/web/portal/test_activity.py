"""A connection's page: the agent's spending, and the connection's history."""

import re

import pytest

from tests.support.actors import words
from tests.support.writes import Trader, trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site)


def bar(page):
    found = re.search(r'<progress[^>]* value="([\d.]+)"[^>]* max="([\d.]+)"', page.text)
    return found and (float(found[1]), float(found[2]))


def test_the_bar_is_the_agents_spending_across_its_connections(site, ada):
    key = Trader.unattended(ada)
    sibling = Trader.unattended(ada, agent_id=key.agent_id)
    key.ask("12.50"), sibling.ask("20"), sibling.report(sibling.ask("40"), "not_run")
    assert bar(key.page()) == (32.5, 100)
    assert "$32.50 of $100.00" in words(key.page())

    unlimited = Trader.with_key(ada).page()
    assert not bar(unlimited)
    assert "no daily limit" in words(unlimited)
    site.clock.advance(hours=24)
    assert bar(key.page()) == (0, 100)


def test_a_connection_and_its_agent_show_their_latest_trades_and_link_to_the_rest(ada):
    key = Trader.unattended(ada)
    for number in range(10):
        key.ask("1", summary=f"Order {number}")
        key.owner.site.clock.advance(seconds=1)
    Trader.unattended(ada, agent_id=key.agent_id).ask("1", summary="Order 10")
    Trader.unattended(ada).ask("1", summary="Order 11")

    def orders(page):
        return [int(n) for n in re.findall(r"Order (\d+)", words(page))]

    for page, newest, shown in (key.page(), 9, 8), (ada.get(f"/agents/{key.agent_id}"), 10, 5):
        everything = ada.get(re.search(r'href="([^"]*)">See all activity', page.text)[1])
        assert orders(everything) == [*reversed(range(newest + 1))]
        assert orders(page) == orders(everything)[:shown]


def test_a_new_owner_sees_nothing_of_the_last_ones_trading(site, ada):
    key, bob = Trader.unattended(ada), site.sign_in("bob@example.com")
    key.ask("60")
    site.cli("agent", "transfer", key.agent_id, "--to", "email:bob@example.com")
    his = Trader.unattended(bob, "80", agent_id=key.agent_id)
    his.ask("5", summary="Bob's order")
    assert bar(his.page()) == (5, 80)
    assert "Buy ETH" not in words(his.page())
    assert not bar(key.page())
    assert "Bob's order" not in words(key.page())
