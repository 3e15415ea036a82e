import threading
import time

from joserfc import jwt
from joserfc.jwk import OctKey

from tests.support.accounts import accounts, is_signed_in
from tests.support.actors import query_of, words
from tests.support.checks import check, failures
from tests.support.google import CLIENT_ID, new_key, scripted_google, unsigned
from tests.support.marks import sqlite_only
from tests.support.programs import free_port
from tests.support.tls import make_certificate

pytestmark = sqlite_only

FLOW = {"next": "/agents"}


def assert_back_at_sign_in(page, message):
    assert (page.url.path, page.url.params["next"]) == ("/login", FLOW["next"])
    assert message in words(page)


def test_google_is_offered_only_when_it_is_set_up(make_site, google):
    assert "Google" in words(make_site(**google.settings).person().get("/login"))
    person = make_site().person()
    assert "Google" not in words(person.get("/login"))
    assert person.post("/login/google").status_code == 404


def test_a_private_authority_is_trusted_through_ssl_cert_file(make_site, tmp_path, monkeypatch):
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    certificate = make_certificate(tmp_path)
    with scripted_google(certificate.server_context()) as google:
        site = make_site(resource=None, **google.settings)
        assert "SSLError" in failures(check(site.environment))["google"]
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate.ca_file))
        assert "google" not in failures(check(site.environment))
        google.sign_in(person := site.person())
    assert is_signed_in(person)


def test_the_request_has_pkce_state_nonce_and_the_account_chooser(make_site, google):
    site = make_site(**google.settings)
    person = site.person()
    first, second = (query_of(person.post("/login/google").headers["Location"]) for _ in range(2))
    for name in ("state", "nonce", "code_challenge"):
        assert first.pop(name) != second[name]
    assert first == {
        "response_type": "code",
        "client_id": CLIENT_ID,
        "redirect_uri": f"{site.issuer}/login/google/callback",
        "scope": "openid email",
        "prompt": "select_account",
        "code_challenge_method": "S256",
    }


def test_both_spellings_of_the_issuer_reach_the_account_of_the_sub(make_site, google):
    site = make_site(**google.settings)
    for issuer in (google.issuer, google.issuer.removeprefix("http://")):
        assert google.sign_in(site.person(), iss=issuer, query=FLOW).url.path == "/agents"
    assert accounts(site) == [["google:1001"]]


def test_a_forged_id_token_signs_nobody_in(make_site, google):
    site, impostor, now = make_site(**google.settings), new_key("first"), int(time.time())
    public_key = OctKey.import_key(google.key.as_dict(private=False)["n"])

    def signed(algorithm, key):
        header = {"alg": algorithm, "kid": "first"}
        return {"sign": lambda claims: jwt.encode(header, claims, key, [algorithm])}

    forgeries = [
        *({claim: None} for claim in ("iss", "aud", "sub", "exp", "nonce")),
        {"nonce": "another"},
        {"iss": "https://accounts.example.com"},
        {"iss": f"{google.issuer}/other"},
        {"aud": "another-client"},
        {"aud": [CLIENT_ID, "another-client"], "azp": "another-client"},
        {"exp": now - 300},
        {"iat": now + 3600},
        {"sub": ""},
        {"sign": lambda claims: google.sign({**claims, "sub": None})},
        {"sign": unsigned},
        {"sign": lambda claims: "not a token"},
        signed("RS256", impostor),
        signed("HS256", public_key),
        signed("RS512", google.key),
    ]
    for forgery in forgeries:
        page = google.sign_in(site.person(), query=FLOW, **forgery)
        assert "Google did not confirm who you are" in words(page), forgery
    assert accounts(site) == []


def test_an_answer_counts_once_in_its_own_browser_for_ten_minutes(make_site, google):
    site = make_site(**google.settings)
    person, victim = site.person(), site.person()
    answer = google.begin(person, query=FLOW)
    google.begin(victim)
    assert "begun elsewhere" in words(victim.get(answer))
    for state in ("", "&state=guess"):
        assert "begun elsewhere" in words(person.get(answer.partition("&")[0] + state))
    assert accounts(site) == []

    assert person.get(answer).url.path == "/agents"
    person.post("/logout")
    assert "has expired" in words(person.get(answer))

    answer = google.begin(person, query=FLOW)
    site.clock.advance(minutes=11)
    assert_back_at_sign_in(person.get(answer), "has expired")
    assert not is_signed_in(person)


def test_a_link_ends_with_the_session_that_began_it(make_site, google):
    site = make_site(**google.settings)
    lost = site.sign_in("ada@example.com")
    answer = google.begin(lost, query={"link": 1})
    site.sign_in("ada@example.com").post("/account/secure")
    lost.get(answer)
    assert accounts(site) == [["email:ada@example.com"]]


def test_a_new_signing_key_is_fetched(make_site, google):
    site = make_site(**google.settings)
    google.sign_in(site.person())
    google.key, old = new_key("second"), google.key
    page = google.sign_in(site.person())
    google.key = old
    assert page.url.path == "/connections"


def test_google_down_at_the_start_keeps_the_flow(make_site, google):
    nowhere = {**google.settings, "google_issuer": f"http://127.0.0.1:{free_port()}"}
    page = make_site(**nowhere).person().post("/login/google?next=/agents")
    assert_back_at_sign_in(page, "We could not reach Google")

    person = make_site(**google.settings).person()
    for reply in (("", 503), "<html>", [], {"issuer": "https://accounts.example.com"}):
        google.overrides["discovery"] = lambda reply=reply: reply
        assert_back_at_sign_in(person.post("/login/google?next=/agents"), "Try again")
    google.overrides.clear()
    assert google.sign_in(person, query=FLOW).url.path == "/agents"


def test_google_failing_at_the_end_keeps_the_flow(make_site, google):
    person = make_site(**google.settings).person()
    failures = [
        ("keys", ("", 500)),
        ("token", ("", 503)),
        ("token", "<html>"),
        ("token", []),
        ("token", ({"error": "invalid_client"}, 401)),
        ("token", {"access_token": "and no ID token"}),
        ("token", {"access_token": "x", "id_token": {}}),
    ]
    for endpoint, reply in failures:
        google.overrides = {endpoint: lambda reply=reply: reply}
        assert_back_at_sign_in(google.sign_in(person, query=FLOW), "Try again")
    assert not is_signed_in(person)


def test_a_hung_google_is_given_up_on(make_site, google):
    site, released = make_site(**google.settings), threading.Event()
    google.overrides["token"] = lambda: {"waited": released.wait(20)}
    page = google.sign_in(site.person(), query=FLOW)
    released.set()
    assert_back_at_sign_in(page, "We could not reach Google")


def test_google_does_not_count_as_a_way_in_once_it_is_no_longer_set_up(make_site, google):
    google.sign_in(make_site(**google.settings).person(), email="ada@gmail.com")
    site = make_site()
    site.clock.advance(days=2)
    page = site.sign_in("ada@gmail.com").post("/account/unlink?identity=email:ada@gmail.com")
    assert "only way to sign in" in words(page)
    assert accounts(site) == [["email:ada@gmail.com", "google:1001"]]
