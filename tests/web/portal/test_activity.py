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


def test_the_history_tells_each_step_newest_first_and_outlives_the_connection(site, ada, app):
    chat = Trader.with_app(ada, app)
    Trader.with_key(ada, agent_id=chat.agent_id).ask(summary="A sibling's")
    chat.change(write_limit="50")
    asked = chat.approved(summary="Buy <b>ETH")
    chat.repeat(asked, "10.05")
    chat.report(asked, "failed", detail="<i>No route")
    chat.ask("51", summary="Too much")
    chat.decide(chat.ask(None, summary="Unwanted"), "deny")
    chat.post("scope", scope="mcp:read")
    chat.post("revoke")

    history = words(chat.page()).partition("History")[2]
    steps = [
        "Connected",
        "Limits changed",
        "$50.00 a trade",
        "Asked to confirm: Buy <b>ETH · $10.00",
        "You approved",
        "Started: Buy <b>ETH · $10.05",
        "Failed",
        "<i>No route",
        "Refused: Too much · $51.00",
        "limit of $50.00",
        "Rejected: Unwanted · Amount unknown",
        "Access lowered",
        "You revoked it",
    ]
    assert [step for step in steps if step not in history] == []
    firsts = ["Ended", "Access lowered", "Rejected", "Refused", "Failed", "Started", "Connected"]
    assert sorted(firsts, key=history.index) == firsts
    assert "sibling" not in history
    assert site.sign_in("bob@example.com").get(f"/connections/{chat.id}").status_code == 404


def test_the_history_is_paged(ada):
    key = Trader.unattended(ada)
    for number in range(30):
        key.ask("1", summary=f"Order {number}")

    def orders(page):
        return [int(n) for n in re.findall(r"Order (\d+)", words(key.page(page=page)))]

    assert orders(1) + orders(2) == [*reversed(range(30))]
    assert "page=2" in key.page().text
    assert (orders("junk"), orders(-1), orders(10**30)) == (orders(1), orders(1), [])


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
