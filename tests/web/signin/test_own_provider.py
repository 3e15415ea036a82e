"""The operator's own OpenID provider. test_google.py has the checks that the two share."""

import pytest

from authsrv.core.clock import system_clock
from authsrv.domain.lifecycle.account_lifecycle import revoke_everyone
from tests.support.accounts import accounts, is_signed_in
from tests.support.actors import answer_in, words
from tests.support.checks import check, failures
from tests.support.google import CLIENT_ID
from tests.support.marks import sqlite_only
from tests.support.openid import OpenIDProvider
from tests.support.programs import free_port

pytestmark = sqlite_only

BUTTON = "Continue with your authsrv account"


def settings_for(issuer, **more):
    client = {"oidc_client_id": CLIENT_ID, "oidc_client_secret": "test-secret"}
    return {"oidc_issuer": issuer, "sign_in_methods": "external", **client, **more}


def test_a_real_provider_gives_a_fresh_sign_in_and_an_address_for_notices(make_live_site):
    port = free_port()
    with OpenIDProvider(f"http://127.0.0.1:{port}/login/external/callback") as provider:
        site = make_live_site(port=port, **settings_for(provider.issuer))  # on the provider's clock
        person, app = site.person(), site.register()
        sent = app.authorize(person).headers["Location"]
        consent = person.get(provider.answer(sent, sub="auth0|7", email="ada@gmail.com"))
        checked = site.cli("check").output
    assert "code" in answer_in(person.approve(consent, scope="mcp:trade"))
    assert accounts(site) == [["external:auth0|7"]]
    assert site.mailbox.wait_for("ada@gmail.com", containing="Chat")
    assert "Discovered" in checked


def test_without_auth_time_a_new_sign_in_is_asked_for_once(make_site, google):
    site = make_site(**settings_for(google.issuer))
    person = site.person()
    person.get(google.answer(person.get("/account").headers["Location"]))

    sent = person.get("/login", link=1)
    assert (answer_in(sent)["prompt"], answer_in(sent)["max_age"]) == ("login", "0")
    refused = person.get(google.answer(sent.headers["Location"]))
    assert "did not confirm a new sign-in" in words(refused)

    sent = person.form(refused, BUTTON).submit().headers["Location"]
    page = person.get(google.answer(sent, auth_time=int(site.clock().timestamp())))
    assert "Link a sign-in method" in words(page)


@pytest.mark.parametrize(("verified", "shown"), [(True, "ada@example.com"), (False, "user-7")])
def test_a_verified_address_is_taken_from_userinfo(make_site, google, verified, shown):
    discovery = google.app.test_client().get("/.well-known/openid-configuration").json
    google.overrides["discovery"] = lambda: discovery | {"userinfo_endpoint": f"{google.issuer}/me"}
    about = {"sub": "user-7", "email": "ada@example.com", "email_verified": verified}
    google.overrides["me"] = lambda: about
    site = make_site(**settings_for(google.issuer))
    person = site.person()
    sent = site.register().authorize(person).headers["Location"]
    assert f"Signed in as {shown}" in words(person.get(google.answer(sent, sub="user-7")))


def test_an_answer_counts_only_from_the_provider_that_was_asked(make_site, google):
    site = make_site(**settings_for(google.issuer, sign_in_methods=None), **google.settings)
    person = site.person()
    swapped = google.begin(person).replace("/google/", "/external/")
    assert "begun elsewhere" in words(person.get(swapped))
    for issuer in (google.issuer.removeprefix("http://"), "https://id.example.com"):
        sent = person.post("/login/external").headers["Location"]
        assert "did not confirm who you are" in words(person.get(google.answer(sent, iss=issuer)))
    assert accounts(site) == []


def test_a_provider_that_is_down_gives_a_page_and_no_loop(make_site):
    site = make_site(**settings_for(f"http://127.0.0.1:{free_port()}"))
    page = site.register().authorize(site.person())
    assert "We could not reach authsrv" in words(page)
    assert page.url.params["next"].startswith("/authorize/")


def test_the_subject_can_be_another_claim(make_site, google):
    site = make_site(**settings_for(google.issuer, oidc_subject_claim="oid"))
    person = site.person()
    sent = person.get("/account")
    assert "profile" in answer_in(sent)["scope"].split()

    refused = person.get(google.answer(sent.headers["Location"]))
    assert "did not send the claim “oid”" in words(refused)
    sent = person.form(refused, BUTTON).submit()
    person.get(google.answer(sent.headers["Location"], oid="6f1c-42"))
    assert accounts(site) == [["external:6f1c-42"]]


def test_an_unverified_address_is_never_the_subject(make_site, google):
    site = make_site(**settings_for(google.issuer, oidc_subject_claim="email"))
    person = site.person()
    sent = person.get("/account").headers["Location"]
    person.get(google.answer(sent, email="ada@example.com", email_verified=False))
    assert accounts(site) == []


def test_a_code_that_stands_in_for_auth_time_signs_nobody_in(make_site, google):
    site = make_site(**settings_for(google.issuer))
    person, address = site.person(), "ada@example.com"
    person.get(google.answer(person.get("/account").headers["Location"]))
    site.cli("user", "link", "external:1001", f"email:{address}")
    stranger = site.person()
    stranger.get("/login/external/callback")  # a page with a form
    assert stranger.post("/login?in_place=1", email=address).status_code == 403

    page, code = person.ask_for_code("eve@example.com", in_place=1)
    assert "not a sign-in method" in words(person.post(page.url, code=code))
    sent = person.post("/login/external?in_place=1").headers["Location"]
    assert "does not say when" in words(person.get(google.answer(sent)))

    page, code = person.ask_for_code(address, in_place=1)
    person.post("/logout")
    for url in (page.url, page.url.copy_with(query=None)):
        assert person.post(url, code=code).is_client_error
    assert not is_signed_in(person)


def test_where_the_provider_gives_auth_time_no_code_stands_in(make_site, google):
    site = make_site(**settings_for(google.issuer))
    person, yesterday = site.person(), int(site.clock().timestamp()) - 86400
    person.get(google.answer(person.get("/account").headers["Location"], auth_time=yesterday))
    site.cli("user", "link", "external:1001", "email:ada@example.com")
    assert person.post("/login?in_place=1", email="ada@example.com").status_code == 403


def test_check_says_when_the_provider_gives_no_auth_time(make_site, google):
    site = make_site(resource=None, clock=system_clock, **settings_for(google.issuer))
    assert "login" not in failures(check(site.environment))
    for claims, is_named in ({}, True), ({"auth_time": int(site.clock().timestamp())}, False):
        person = site.person()
        person.get(google.answer(person.get("/account").headers["Location"], **claims))
        assert ("auth_time" in failures(check(site.environment)).get("login", "")) is is_named


def test_check_leaves_out_sessions_that_revoking_everyone_has_just_ended(make_site, google):
    site = make_site(resource=None, clock=system_clock, **settings_for(google.issuer))
    person = site.person()
    person.get(google.answer(person.get("/account").headers["Location"]))
    with site.node.session.begin() as db:
        revoke_everyone(db, site.clock())
    assert "login" not in failures(check(site.environment))


@pytest.mark.parametrize(("verified", "is_kept"), [(True, False), (False, True)])
def test_only_a_verified_change_of_address_drops_the_old_one(make_site, google, verified, is_kept):
    site = make_site(**settings_for(google.issuer))
    for email, is_verified in ("former@example.com", True), ("zoë@example.com", verified):
        person = site.person()
        sent = person.get("/account").headers["Location"]
        page = person.get(google.answer(sent, email=email, email_verified=is_verified))
    assert ("former@example.com" in words(page)) is is_kept


def test_consent_asks_the_provider_again_though_other_methods_are_offered(make_site, google):
    site = make_site(**settings_for(google.issuer, sign_in_methods=None))
    browser = site.person()
    browser.get(google.answer(browser.post("/login/external").headers["Location"], sub="ada"))
    sent = site.register().authorize(browser).headers["Location"]
    assert "Signed in as bob" in words(browser.get(google.answer(sent, sub="bob", email=None)))
