"""Approving in a real browser, while the app's call waits."""

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from authsrv.demo.server import create_app
from tests.guard.harness import Authority
from tests.support.marks import sqlite_only
from tests.support.mcp import sdk_client
from tests.support.pages import press, share_session
from tests.support.passkeys import install_authenticator, on_localhost
from tests.support.site import eventually
from tests.support.waiting import waiting_calls
from tests.support.writes import Trader, trading_site

pytestmark = sqlite_only

ORDER = {"symbol": "ETH", "side": "buy", "quantity": "0.1"}
SLOW_TO_TOUCH = """() => {
  const get = navigator.credentials.get.bind(navigator.credentials);
  const touched = new Promise((resolve) => (window.touch = resolve));
  navigator.credentials.get = (options) => touched.then(() => get(options));
}"""


@pytest.fixture
def site(make_site):
    return trading_site(make_site, listen=True, **on_localhost())


def sign_in_with_a_passkey(person, page):
    """Return a function that counts the touches since then."""
    share_session(person, page, person.site.issuer)
    authenticator = install_authenticator(page)
    page.goto(f"{person.site.issuer}/account")
    press(page, "Add a passkey")

    def uses():
        return authenticator("getCredentials")["credentials"][0]["signCount"]

    at_first = uses()
    return lambda: uses() - at_first


def test_one_touch_takes_the_owner_from_the_link_to_the_result_in_the_official_client(site, page):
    async def chat(url, token):
        """Do as the reply tells a model to: show the link, and call again at once."""
        async with sdk_client(url, token, waits=True) as client:
            asked = (await client.call_tool("place_order", ORDER)).structured_content
            shown.append(asked["approvalUrl"])
            again = ORDER | {"confirmationToken": asked["confirmationToken"]}
            return (await client.call_tool("place_order", again)).structured_content

    with (
        Authority(site).deploy(create_app) as demo,
        waiting_calls() as waiting,
        start_blocking_portal() as portal,
    ):
        app, shown = demo.connect("app"), []
        touches = sign_in_with_a_passkey(demo.owner, page)
        result = portal.start_task_soon(chat, demo.config.resource, app.token)
        eventually(lambda: waiting)
        page.goto(shown[0])
        press(page, "Approve")

        assert result.result(20)["status"] == "filled"
        expect(page.get_by_role("heading", level=1)).to_have_text("Done")
        assert touches() == 1


def test_the_list_updates_by_itself_and_answers_without_a_row_moving(site, ada, page):
    key = Trader.with_key(ada)
    touches = sign_in_with_a_passkey(ada, page)
    page.goto(f"{site.issuer}/approvals")
    page.evaluate("window.stayed = true")
    rows = page.locator("[data-requests] > li")
    asked = []
    for summary in "Buy ETH", "Buy BTC":
        site.clock.advance(seconds=1)
        asked.append(key.ask(summary=summary, arguments={"order": summary}))
        expect(rows).to_have_count(len(asked))
    expect(page.get_by_text("Nothing is waiting")).to_be_hidden()

    page.get_by_role("button", name="Reject Buy BTC").click()
    expect(rows.last).to_contain_text("Rejected")
    page.get_by_role("button", name="Approve Buy ETH").click(delay=700)  # no click counts at once
    expect(rows.first).to_contain_text("Approved")
    key.report(key.repeat(asked[0], arguments={"order": "Buy ETH"}), "succeeded")
    expect(rows).to_contain_text(["Done", "Rejected"])
    assert (touches(), page.evaluate("window.stayed")) == (1, True)


def test_a_touch_counts_although_another_trade_ran_while_the_prompt_was_open(site, ada, page):
    key = Trader.with_key(ada, daily_limit="100")
    first = key.approved(summary="Buy ETH")
    key.ask(summary="Buy BTC", arguments={"order": "BTC"})
    sign_in_with_a_passkey(ada, page)
    page.goto(f"{site.issuer}/approvals")
    page.evaluate(SLOW_TO_TOUCH)
    eth, btc = (page.locator("[data-requests] > li", has_text=f"Buy {x}") for x in ("ETH", "BTC"))

    page.get_by_role("button", name="Approve Buy BTC").click()
    key.repeat(first)  # which changes what every row says is left of the daily limit
    expect(eth).to_contain_text("Started")
    page.evaluate("touch()")
    expect(btc).to_contain_text("Approved")
    expect(btc).to_contain_text("$90.00 of $100.00")
