"""The operator's own login: their backend accepts a challenge, and the browser brings a secret."""

from datetime import timedelta

import pytest

from authsrv.core.environment import SettingsError as SettingsError
from authsrv.core.settings import load_settings
from tests.support.accounts import accounts, everything_stored, is_signed_in
from tests.support.actors import answer_in, query_of, words
from tests.support.admin import Admin
from tests.support.backend import ExampleBackend
from tests.support.chain import Key
from tests.support.keys import claims, enable_onboarding, import_keys, old_key, step
from tests.support.marks import pooled_too, sqlite_only
from tests.support.passkeys import SoftPasskey, on_localhost
from tests.support.site import in_parallel

LOGIN_URL = "https://dashboard.example.com/login?from=authsrv"
SUBJECT = "did:privy:Ada42"
ADA = "ada@example.com"


class Dashboard:
    """An operator's login. It is never dialled: the tests play its part."""

    def __init__(self, make_site, sign_in_methods="external", **settings):
        self.site = make_site(
            login_url=LOGIN_URL, service_name="Acme", sign_in_methods=sign_in_methods, **settings
        )
        self.backend = Admin(self.site, "login", "--login")

    def accept(self, sent, backend=None, **login):
        assert sent.headers["Location"].startswith(f"{LOGIN_URL}&login_challenge=")
        challenge = answer_in(sent)["login_challenge"]
        body = {"subject": SUBJECT, **login}
        return (backend or self.backend).call("POST", f"/logins/{challenge}/accept", body)

    def answer(self, person, sent, minutes_ago=0, **login):
        if minutes_ago is not None:
            moment = self.site.clock() - timedelta(minutes=minutes_ago)
            login = {"authenticated_at": moment.isoformat(), **login}
        return person.get(self.accept(sent, **login).json()["redirect_to"])

    def sign_in(self, **login):
        person = self.site.person()
        self.answer(person, person.get("/account"), **login)
        return person

    def press(self, person, page):
        return person.form(page, "Continue with your Acme account").submit()


@pytest.fixture
def dashboard(make_site):
    return Dashboard(make_site)


def test_a_dashboards_user_reaches_consent_without_a_sign_in_page(dashboard):
    site = dashboard.site
    person, app = site.person(), site.register()
    sent = app.authorize(person)
    assert "prompt" not in answer_in(sent)

    consent = dashboard.answer(person, sent, email=ADA)

    assert f"Signed in as {ADA}" in words(consent)
    code = answer_in(person.approve(consent, scope="mcp:trade"))["code"]
    assert (
        claims(site, app.redeem(code).json()["access_token"])["identity"] == f"external:{SUBJECT}"
    )


@sqlite_only
@pytest.mark.parametrize("path", ["/connections", "/approvals"])
def test_the_portal_is_handed_off_too(dashboard, path):
    person = dashboard.site.person()
    assert dashboard.answer(person, person.get(path), subject=42).url.path == path
    assert accounts(dashboard.site) == [["external:42"]]


@sqlite_only
def test_a_login_works_once_in_the_browser_that_began_it_and_was_sent_back(dashboard):
    site = dashboard.site
    began, victim = site.person(), site.person()
    sent = began.get("/agents")
    back = dashboard.accept(sent).json()["redirect_to"]
    secret = query_of(back)["login_verifier"]
    assert secret.lower() not in everything_stored(site)
    assert dashboard.accept(sent, subject="eve").status_code == 409

    assert "begun elsewhere" in words(victim.get(back))
    for guess in ("", "lv-guess"):
        assert "has expired" in words(began.get(back.replace(secret, guess)))
    assert accounts(site) == []

    assert began.get(back).url.path == "/agents"
    assert began.get(back).url.path == "/agents"  # a reload
    began.post("/logout")
    assert "has expired" in words(began.get(back))
    assert not is_signed_in(began)


@pooled_too
def test_accepting_again_for_the_same_person_works_before_and_after_their_return(dashboard):
    person = dashboard.site.person()
    sent = person.get("/agents")
    replies = in_parallel(*(lambda: dashboard.accept(sent) for _ in range(3)))
    [back] = {reply.json()["redirect_to"] for reply in replies}
    assert person.get(back).url.path == "/agents"
    assert dashboard.answer(person, sent).url.path == "/agents"
    assert dashboard.accept(sent, subject="eve").status_code == 409
    person.post("/logout")
    assert "has expired" in words(dashboard.answer(person, sent))


@sqlite_only
def test_consent_asks_again_and_a_login_that_fails_leaves_nobody_signed_in(dashboard):
    dashboard.sign_in(subject="bob")
    dashboard.site.cli("user", "disable", "external:bob")
    browser = dashboard.sign_in()
    page = dashboard.answer(browser, dashboard.site.register().authorize(browser), subject="bob")
    assert "account is disabled" in words(page)
    assert browser.get("/account").headers["Location"].startswith(LOGIN_URL)


def test_the_operator_signs_a_person_out_and_their_connections_stay(dashboard):
    site = dashboard.site
    ada, bob, late = dashboard.sign_in(), dashboard.sign_in(subject="bob"), site.person()
    key, back = ada.create_key(), dashboard.accept(late.get("/agents")).json()["redirect_to"]
    for subject, sessions in (SUBJECT, 1), (SUBJECT, 0), (7, 0):
        reply = dashboard.backend.call("POST", "/logins/sign-out", {"subject": subject})
        assert reply.json() == {"sessions": sessions}
    assert "has expired" in words(late.get(back))
    assert ada.get("/account").headers["Location"].startswith(LOGIN_URL)
    assert (is_signed_in(bob), site.resource.accepts(key)) == (True, True)


@sqlite_only
def test_a_login_that_is_unaccepted_or_old_signs_nobody_in(dashboard):
    person = dashboard.site.person()
    first, second = person.get("/agents"), person.get("/agents")
    early = person.get("/login/external/callback", **answer_in(first), login_verifier="")
    assert "has expired" in words(early)
    back = dashboard.accept(first).json()["redirect_to"]
    dashboard.site.clock.advance(minutes=10)

    assert dashboard.accept(second).status_code == 404
    late = person.get(back)
    assert accounts(dashboard.site) == []
    assert dashboard.answer(person, dashboard.press(person, late)).url.path == "/agents"


@pooled_too
def test_of_accepts_that_race_one_wins_and_names_the_person(dashboard):
    person = dashboard.site.person()
    sent = person.get("/agents")
    replies = in_parallel(*(lambda n=n: dashboard.accept(sent, subject=n) for n in range(4)))
    statuses = [reply.status_code for reply in replies]
    assert sorted(statuses) == [200, 409, 409, 409]
    person.get(replies[statuses.index(200)].json()["redirect_to"])
    assert accounts(dashboard.site) == [[f"external:{statuses.index(200)}"]]


@sqlite_only
def test_only_a_login_token_and_good_input_accept_a_login(dashboard):
    site = dashboard.site
    sent = site.person().get("/agents")
    for other in (Admin(site, "writer"), Admin(site, "reader", "--read-only")):
        assert dashboard.accept(sent, other).status_code == 403
    tomorrow = (site.clock() + timedelta(days=1)).isoformat()
    faults = {
        "subject": ["", " ada", "a\0", "x" * 256, None, True],
        "authenticated_at": ["yesterday", "2026-03-10T12:00:00", tomorrow],
    }
    for field, values in faults.items():
        for value in values:
            reply = dashboard.accept(sent, **{field: value})
            assert reply.status_code == 400, value
            assert reply.json()["error_description"].startswith(field), value
    assert dashboard.accept(sent, authenticated_at=int(site.clock().timestamp())).is_success


@sqlite_only
def test_an_address_that_cannot_be_used_is_left_out_and_locks_nobody_out(dashboard, caplog):
    for email in "ada", "zoë@example.com", "a@example.com\nBcc: eve@example.com":
        assert is_signed_in(dashboard.sign_in(email=email))
    assert "@example.com" not in everything_stored(dashboard.site)
    assert caplog.text.count("not an address that can be mailed") == 3


@sqlite_only
@pytest.mark.parametrize("minutes_ago", [None, 11])
def test_an_old_sign_in_is_asked_for_once_more_and_then_gets_an_error(dashboard, minutes_ago):
    person, app = dashboard.site.person(), dashboard.site.register()
    consent = dashboard.answer(person, app.authorize(person), minutes_ago)
    sent = dashboard.press(person, person.approve(consent, scope="mcp:trade"))
    assert answer_in(sent)["prompt"] == "login"

    refused = dashboard.answer(person, sent, minutes_ago)
    assert "Acme did not confirm a new sign-in" in words(refused)
    other = dashboard.answer(person, dashboard.press(person, refused), subject="bob")
    assert "not a sign-in method of this account" in words(other)

    confirmed = dashboard.answer(person, dashboard.press(person, other))
    assert confirmed.url.path.startswith("/confirm/")
    assert "code" in answer_in(person.approve(consent, scope="mcp:trade"))


@sqlite_only
def test_a_login_never_stands_in_for_a_passkey(make_site):
    dashboard = Dashboard(make_site, **on_localhost())
    passkey = SoftPasskey()
    passkey.offer(dashboard.sign_in())
    person = dashboard.sign_in()

    consent = dashboard.answer(person, dashboard.site.register().authorize(person))
    page = person.approve(consent, scope="mcp:trade")

    assert "code" in answer_in(passkey.confirm(person, page))
    assert person.post_json("/login/passkey/options").status_code == 403  # it is not listed


@sqlite_only
def test_the_address_gets_notices_and_joins_no_account(make_site):
    dashboard = Dashboard(make_site, sign_in_methods=None)
    site = dashboard.site
    site.sign_in(ADA)
    for login in ({"email": "old@example.com"}, {"email": "Ada@Example.com"}, {}):
        person = site.person()
        dashboard.answer(person, dashboard.press(person, person.get("/account")), **login)
    assert accounts(site) == [[f"email:{ADA}"], [f"external:{SUBJECT}"]]

    person.approve(dashboard.answer(person, site.register().authorize(person)))
    assert site.mailbox.wait_for(ADA, containing="Chat")


@sqlite_only
def test_notices_stop_going_to_an_address_that_the_login_has_replaced(dashboard):
    dashboard.sign_in(email="former@example.com")
    person = dashboard.sign_in(email="zoë@example.com")
    assert "former@example.com" not in everything_stored(dashboard.site)
    assert SUBJECT[:8] in words(person.get("/account"))


@sqlite_only
def test_an_owner_links_the_login_to_the_account_that_they_have(make_site):
    dashboard = Dashboard(make_site, sign_in_methods="Email, external")
    ada = dashboard.site.sign_in(ADA)
    page = ada.get("/login", link=1)
    assert "wallet" not in words(page)
    assert "Linked" in words(dashboard.answer(ada, dashboard.press(ada, page), minutes_ago=60))
    assert accounts(dashboard.site) == [[f"email:{ADA}", f"external:{SUBJECT}"]]


@sqlite_only
def test_the_last_method_that_is_offered_cannot_be_unlinked(make_site):
    before = Dashboard(make_site, sign_in_methods=None)
    ada = before.site.sign_in(ADA)
    before.answer(ada, before.press(ada, ada.get("/login", link=1)))
    site = make_site(login_url=LOGIN_URL, sign_in_methods="external")
    person = site.person()
    person.http.cookies.update(ada.http.cookies)

    refused = person.post(f"/account/unlink?identity=external:{SUBJECT}")

    assert "only way to sign in" in words(refused)
    assert accounts(site) == [[f"email:{ADA}", f"external:{SUBJECT}"]]


@sqlite_only
def test_signing_out_or_deleting_the_account_does_not_sign_in_again(dashboard):
    assert "You are signed out" in words(dashboard.sign_in().post("/logout"))
    assert "account is deleted" in words(dashboard.sign_in().post("/account/delete"))
    assert accounts(dashboard.site) == []


@sqlite_only
def test_a_disabled_user_gets_a_page_and_no_loop(dashboard):
    dashboard.sign_in()
    dashboard.site.cli("user", "disable", f"external:{SUBJECT}")
    person = dashboard.site.person()
    assert "account is disabled" in words(dashboard.answer(person, person.get("/account")))


@sqlite_only
def test_an_external_identity_owns_agents_and_imported_keys(make_site):
    with ExampleBackend() as backend:
        dashboard = Dashboard(make_site, agents_url=backend.url, agents_token=backend.token)
        site, key, identity = dashboard.site, old_key(), f"external:{SUBJECT}"
        backend.put("1042", identity, name="Borealis")
        import_keys(site, [(key, "1042", identity)])
        person = dashboard.sign_in()

        assert claims(site, key)["identity"] == identity
        assert "Imported key" in words(person.get("/connections"))
        consent = dashboard.answer(person, site.register().authorize(person))
        assert "code" in answer_in(person.approve(consent, agent_id="1042"))


@sqlite_only
def test_a_method_that_is_not_listed_cannot_be_used(make_site, google):
    dashboard = Dashboard(make_site, **google.settings)
    site, person, wallet = dashboard.site, dashboard.sign_in(), {"address": Key().address}
    enable_onboarding(site)
    replies = [
        person.post("/login", email=ADA),
        person.post("/login/wallet/pair"),
        person.post_json("/login/wallet/challenge", **wallet, chain_id=1),
        step(site, "email/start", email=ADA),
        step(site, "wallet/start", **wallet, chain_id=1),
    ]
    assert [reply.status_code for reply in replies] == [403] * 5
    assert person.post("/login/google").status_code == 404


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sign_in_methods": "external"}, "external needs AUTHSRV_LOGIN_URL"),
        ({"sign_in_methods": "email,google"}, "google needs AUTHSRV_GOOGLE_CLIENT_ID"),
        ({"sign_in_methods": "sms"}, "AUTHSRV_SIGN_IN_METHODS: Input should be 'email'"),
        ({"sign_in_methods": "passkey", "issuer": "http://localhost"}, "can make an account"),
        ({"login_url": "http://example.com/login"}, "AUTHSRV_LOGIN_URL: must use https"),
        ({"oidc_issuer": "https://id.example.com"}, "AUTHSRV_OIDC_CLIENT_ID: needed"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(**settings)


@sqlite_only
def test_a_link_to_ask_again_signs_out_nobody_who_came_another_way(make_site):
    ada = Dashboard(make_site, "external,email").site.sign_in(ADA)
    ada.get("/login/external/again")
    assert is_signed_in(ada)
