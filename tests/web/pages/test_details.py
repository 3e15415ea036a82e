"""Copying a key, other people's text, errors, wording and the operator's brand."""

import json
import re

from playwright.sync_api import expect

from tests.support.actors import words
from tests.support.marks import sqlite_only
from tests.support.pages import ask_consent, press, share_session
from tests.web.pages.tours import OWN_SCOPES

pytestmark = sqlite_only

MARKUP = "\"'><b id=planted>{{ 7 * 7 }}</b>"


def test_copy_puts_the_key_and_its_configuration_on_the_clipboard(page, site, ada):
    share_session(ada, page)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{site.url}/keys/new")
    page.get_by_label("Label").fill("Script")
    press(page, "Create key")

    def copy(title):
        page.get_by_role("button", name=f"Copy {title}").click()
        page.get_by_role("button", name=f"Copied {title}").wait_for()
        return page.evaluate("navigator.clipboard.readText()")

    key = copy("Key")
    assert site.resource.accepts(key)
    server = {"url": site.resource.url, "headers": {"Authorization": f"Bearer {key}"}}
    assert json.loads(copy("Cursor")) == {"mcpServers": {"agent": server}}


def test_names_and_summaries_stay_text(page, site, ada):
    share_session(ada, page)
    site.resource.declare_writes()
    app = site.register(client_name=MARKUP)
    connected = app.connect(ada, agent_name=MARKUP, scope="mcp:trade")
    write = site.resource.write(connected.access, summary=MARKUP, arguments={MARKUP: MARKUP})
    paths = ["/connections", f"/connections/{connected.id}", "/agents", "/approvals", "/keys/new"]
    paths += [f"/agents/{connected.agent_id}", "/connections/revoke"]

    def check():
        assert MARKUP in page.inner_text("main"), page.url
        assert page.locator("#planted").count() == 0, page.url

    for path in [*paths, "/account/delete", f"/approvals/{write.json()['write_id']}"]:
        page.goto(site.url + path)
        check()
    ask_consent(page, app)
    check()
    page.goto(f"{site.url}/connections")
    page.get_by_role("button", name="Revoke \"'>").click()
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    press(page, "Revoke access")
    expect(page.get_by_role("status")).to_contain_text(MARKUP)


def test_a_refusal_is_tied_to_its_field_and_keeps_what_was_typed(page, site):
    page.goto(f"{site.url}/login")
    field = page.get_by_label("Email address")
    expect(field).not_to_have_attribute("aria-invalid", "true")
    field.fill("ada@")
    press(page, "Continue with email")
    expect(page).to_have_title("Error: Sign in · authsrv")
    expect(field).to_have_value("ada@")
    expect(field).to_have_attribute("aria-invalid", "true")
    expect(field).to_have_accessible_description(page.get_by_role("alert").inner_text())


def test_without_a_wallet_the_sign_in_page_offers_a_wallet_app(page, site):
    page.goto(f"{site.url}/login")
    expect(page.get_by_role("button", name="wallet")).to_have_text(["Continue with a wallet app"])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_server_with_its_own_scopes_is_never_said_to_trade(make_site):
    site = make_site(resource=None)
    site.resource = site.add_resource("https://vault.example.com/mcp", scopes=OWN_SCOPES)
    site.resource.declare_writes("rebalance")
    ada, app = site.sign_in("ada@example.com"), site.register()
    connected = app.connect(ada, scope="action", write_limit="5")
    pages = ["/connections", f"/connections/{connected.id}", "/keys/new", "/approvals"]
    pages += ["/agents", f"/agents/{connected.agent_id}"]
    for reply in [app.authorize(ada), *map(ada.get, pages)]:
        assert reply.status_code == 200
        assert not re.search("trad(e|ing)", words(reply), re.I), reply.url


def test_the_operator_sets_name_logo_colour_and_links(page, make_site, tmp_path):
    logo = tmp_path / "logo.svg"
    logo.write_text('<svg xmlns="http://www.w3.org/2000/svg" width="40" height="20"/>')
    links = {
        "terms_url": "https://example.com/terms",
        "privacy_url": "https://example.com/privacy",
        "support_url": "mailto:help@example.com",
    }
    site = make_site(listen=True, service_name="A & B", logo=logo, accent_color="#012", **links)
    page.goto(f"{site.url}/login")

    expect(page).to_have_title("Sign in · A & B")
    expect(page.get_by_role("link", name="A & B").locator("img")).to_have_js_property(
        "naturalWidth", 40
    )
    footer = page.locator("footer a")
    expect(footer).to_have_text(["Terms", "Privacy", "Support"])
    assert [link.get_attribute("href") for link in footer.all()] == list(links.values())
    button = page.get_by_role("button", name="Continue with email")
    expect(button).to_have_css("background-color", "rgb(0, 17, 34)")
    page.emulate_media(color_scheme="dark")  # where so dark a button would not show
    expect(button).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(button).to_have_css("color", "rgb(0, 17, 34)")
