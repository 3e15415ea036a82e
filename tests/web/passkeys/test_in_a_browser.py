"""The script, against Chromium's virtual authenticator."""

import pytest
from playwright.sync_api import expect

from tests.support.marks import sqlite_only
from tests.support.pages import press, share_session
from tests.support.passkeys import install_authenticator, on_localhost
from tests.support.writes import ASK, trading_site

pytestmark = sqlite_only


@pytest.fixture
def site(make_site):
    return trading_site(make_site, listen=True, **on_localhost())


@pytest.fixture
def authenticator(site, ada, trader, page):
    share_session(ada, page, site.issuer)
    control = install_authenticator(page)
    page.goto(f"{site.issuer}/connections")
    press(page, "Add a passkey")
    expect(page.get_by_role("status").first).to_contain_text("is added")
    return control


def touches(authenticator):
    [credential] = authenticator("getCredentials")["credentials"]
    return credential["signCount"]


def test_approving_is_one_touch_and_a_refused_one_can_be_tried_again(page, trader, authenticator):
    asked = trader.ask()
    page.goto(asked["approval_url"])
    authenticator("setUserVerified", isUserVerified=False)
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing has changed")
    assert trader.confirms(asked) == ASK

    authenticator("setUserVerified", isUserVerified=True)
    before = touches(authenticator)
    page.get_by_role("button", name="Approve").dblclick()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Approved")
    assert (trader.confirms(asked), touches(authenticator)) == ("run", before + 1)


def test_signed_out_autofill_signs_in_and_a_second_touch_approves(page, trader, authenticator):
    asked, before = trader.ask(), touches(authenticator)
    page.context.clear_cookies()
    page.goto(asked["approval_url"])  # the virtual authenticator picks the suggestion by itself
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Approved")
    assert (trader.confirms(asked), touches(authenticator)) == ("run", before + 2)


def test_the_button_signs_in_where_there_is_no_autofill(site, page, authenticator):
    page.context.clear_cookies()
    page.add_init_script("PublicKeyCredential.isConditionalMediationAvailable = () => false")
    page.goto(f"{site.issuer}/account")
    press(page, "Sign in with a passkey")
    expect(page.get_by_role("main")).to_contain_text("with a passkey")
    page.get_by_role("button", name="Add a passkey").click()
    expect(page.get_by_role("alert")).to_contain_text("already has one of your passkeys")


def test_a_key_is_made_by_one_touch_on_the_page_that_describes_it(site, page, authenticator):
    page.goto(f"{site.issuer}/keys/new")
    page.get_by_label("Label").fill("Nightly")
    page.get_by_label("Read and trade").check()
    press(page, "Create key")
    expect(page.get_by_role("heading", level=1)).to_have_text("Create the key “Nightly”")
    press(page, "Confirm with your passkey")
    assert site.resource.accepts(page.locator("#secret").inner_text())
