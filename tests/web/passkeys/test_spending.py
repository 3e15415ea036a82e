"""An account that has a passkey needs it for everything that could spend."""

import pytest

from authsrv.core.environment import SettingsError as SettingsError
from tests.support.accounts import accounts, everything_stored
from tests.support.actors import answer_in, secret_in, words
from tests.support.backend import ExampleBackend
from tests.support.chain import Key
from tests.support.google import scripted_google
from tests.support.keys import (
    claims,
    complete,
    enable_onboarding,
    keys_api,
    onboard,
    refusal,
    start_by_email,
    unended,
)
from tests.support.marks import sqlite_only
from tests.support.passkeys import SoftPasskey, add_passkey, asks_for_passkey, on_localhost
from tests.support.writes import trading_site

pytestmark = sqlite_only

ADA = "email:ada@example.com"
NEEDED = (403, "passkey_needed")


def test_a_mailbox_and_a_fresh_session_open_no_path_that_spends(site, ada, app, trader, passkey):
    same = {"agent_id": trader.agent_id}
    reader = app.connect(ada, **same, end_date="2030-01-01")
    before = unended(site)
    limits = ada.form(trader.page(), "Save")
    attempts = {
        "grant": ada.approve(app.authorize(ada), **same, scope="mcp:trade"),
        "key": ada.post("/keys/new", **same, label="More", scope="mcp:trade"),
        "bootstrap token": ada.post("/keys/bootstrap", **same),
        "raise": ada.post(f"/connections/{reader.id}", scope="mcp:trade"),
        "limit": limits.submit(daily_limit="101"),
        "chat": limits.submit(confirm="chat"),
        "unasked": limits.submit(ask_above="5"),
        "replace": ada.form(app.authorize(ada), "Allow").submit(replace=reader.id, end_date=""),
        "method": ada.sign_in("thief@example.com", link=1),
        "passkey": ada.post("/account/passkeys"),
        "remove": ada.form(ada.get("/account"), "Remove Phone").submit(),
        "rename": ada.form(ada.get("/account"), "Save name").submit(name="Lost"),
    }
    for name, page in attempts.items():
        assert asks_for_passkey(page), name
        assert asks_for_passkey(ada.form(page, "Confirm with your passkey").submit()), name
    assert ada.sign_in_with_wallet(Key(), link=True).json()["redirect"].startswith("/confirm/")
    assert ada.post("/confirm/link", identity="email:thief@example.com").status_code == 400
    assert (unended(site), accounts(site), trader.remaining()) == (before, [[ADA]], "100.00")
    assert claims(site, reader.access)["scope"] == "mcp:read"


def test_linking_unlinking_and_deleting_each_take_one_touch(site, ada, trader, passkey):
    asked = ada.sign_in("work@example.com", link=1)
    assert "Method work@example.com" in words(asked)
    assert "Linked" in words(passkey.confirm(ada, asked))

    asked = ada.post(f"/account/unlink?identity={ADA}")
    assert accounts(site) == [[ADA, "email:work@example.com"]]
    assert "Unlinked" in words(passkey.confirm(ada, asked))

    ada.post("/agents/archive", agent_id=trader.agent_id)
    asked = ada.post("/account/delete")
    assert accounts(site) == [["email:work@example.com"]]
    assert "deleted" in words(passkey.confirm(ada, asked))
    assert not any(word in everything_stored(site) for word in ("phone", "work@example.com"))
    assert "No account here" in words(passkey.sign_in(site.person()))


def test_one_touch_finishes_a_grant_on_an_old_sign_in(site, ada, app, trader, passkey):
    site.clock.advance(hours=1)
    form = ada.form(app.authorize(ada), "Allow")
    asked = form.submit(scope="mcp:trade", daily_limit="250")
    assert "Access Read and trade Most per 24 hours from $100.00 to $250.00" in words(asked)
    assert app.redeem(answer_in(passkey.confirm(ada, asked))["code"]).is_success
    assert trader.remaining() == "250.00"
    assert asks_for_passkey(form.person.post("/keys/bootstrap", agent_id=trader.agent_id))


def test_reading_rejecting_tightening_and_revoking_need_no_passkey(site, ada, app, trader, passkey):
    site.clock.advance(hours=1)
    app.connect(ada, agent_id=trader.agent_id)
    assert "Rejected" in words(trader.decide(trader.ask(), "deny"))
    trader.change(daily_limit="50")
    trader.save(scope="mcp:read")
    assert claims(site, trader.token)["scope"] == "mcp:read"
    trader.post("revoke", decision="allow")
    assert unended(site) == ["Chat"]


def test_google_signs_in_through_the_address_but_does_not_become_a_method(make_site):
    with scripted_google() as google:
        site = make_site(**on_localhost(), **google.settings)
        add_passkey(site.sign_in("ada@gmail.com"))
        assert "ada@gmail.com" in words(google.sign_in(site.person(), email="ada@gmail.com"))
    assert accounts(site) == [["email:ada@gmail.com"]]


def test_onboarding_gives_such_an_account_no_trading_key_and_makes_no_agent(make_site):
    with ExampleBackend() as backend:
        site = make_site(**on_localhost(), agents_url=backend.url, agents_token=backend.token)
        add_passkey(site.sign_in("ada@example.com"))
        enable_onboarding(site, "--scope", "mcp:trade")
        assert refusal(complete(site, start_by_email(site, "ada@example.com")[0])) == NEEDED
        assert backend.calls["/create"] == 0


def test_onboarding_still_gives_it_a_key_that_reads(site, passkey):
    enable_onboarding(site)
    assert onboard(site, "ada@example.com")["scope"] == "mcp:read"
    enable_onboarding(site, "--scope", "mcp:trade")
    assert refusal(complete(site, start_by_email(site, "ada@example.com")[0])) == NEEDED


def test_a_bootstrap_token_makes_trading_keys_only_if_the_passkey_made_it(site, ada, trader):
    enable_onboarding(site, "--scope", "mcp:trade")
    early = ada.create_bootstrap_token(trader.agent_id)
    passkey = add_passkey(ada)
    assert refusal(keys_api(site, early, scope="mcp:trade")) == NEEDED
    assert keys_api(site, early).is_success
    site.clock.advance(seconds=1)
    asked = ada.post("/keys/bootstrap", agent_id=trader.agent_id, ceiling="mcp:trade")
    assert keys_api(site, secret_in(passkey.confirm(ada, asked)), scope="mcp:trade").is_success


def test_an_operator_can_require_a_passkey_for_trading(make_site):
    site = trading_site(make_site, **on_localhost(), require_passkey=True)
    ada, app, passkey = site.sign_in("ada@example.com"), site.register(), SoftPasskey()
    enable_onboarding(site, "--scope", "mcp:trade")
    assert refusal(complete(site, start_by_email(site)[0])) == NEEDED
    app.connect(ada)
    asked = ada.approve(app.authorize(ada), scope="mcp:trade")
    assert "requires a passkey" in words(asked)
    answer = passkey.create(site, ada.post_json("/account/passkeys/options").json())
    back = ada.form(asked, "Add a passkey").submit(new_passkey=answer)
    assert app.redeem(answer_in(passkey.confirm(ada, back))["code"]).is_success


@pytest.mark.parametrize("issuer", ["http://127.0.0.1:8000", "http://[::1]", "https://203.0.113.7"])
def test_requiring_a_passkey_where_none_works_is_refused(make_site, issuer):
    with pytest.raises(SettingsError, match="IP address"):
        make_site(issuer=issuer, require_passkey=True)
