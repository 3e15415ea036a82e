import html
import re

from authsrv.web.session import HOME, local_path
from tests.support.accounts import accounts, everything_stored, is_signed_in
from tests.support.actors import code_in, words
from tests.support.chain import Key
from tests.support.marks import sqlite_only


def copy_of(person):
    thief = person.site.person()
    thief.http.cookies.update(person.http.cookies)
    return thief


def test_signing_in_replaces_the_session_and_signing_out_kills_copies(site):
    ada = site.person()
    planted_token, planted = ada.csrf(), copy_of(ada)
    ada.sign_in("ada@example.com")
    assert not is_signed_in(planted)
    assert ada.post("/account/secure", csrf_token=planted_token).status_code == 400

    first = copy_of(ada)
    assert is_signed_in(first)
    ada.sign_in()
    assert not is_signed_in(first)

    second = copy_of(ada)
    assert is_signed_in(second)
    ada.post("/logout")
    assert not is_signed_in(second)


def test_a_session_lasts_fourteen_days_and_no_cookie_secret_is_stored(site, ada):
    cookie = site.flask.session_interface.get_signing_serializer(site.flask)
    stored = everything_stored(site)
    assert cookie.loads(ada.http.cookies["authsrv-session"])["_user_id"].lower() not in stored
    assert ada.http.cookies["authsrv-browser"].lower() not in stored

    site.clock.advance(days=13, hours=23)
    assert is_signed_in(ada)
    site.clock.advance(hours=1)
    assert not is_signed_in(ada)


@sqlite_only
def test_on_https_cookies_are_secure_and_bound_to_the_host(make_site):
    person = make_site(issuer="https://auth.example.com").person()
    person.sign_in("ada@example.com")
    cookies = list(person.http.cookies.jar)
    assert {one.name for one in cookies} == {"__Host-authsrv-session", "__Host-authsrv-browser"}
    for one in cookies:
        assert one.secure
        assert one.has_nonstandard_attr("HttpOnly")
        assert one.get_nonstandard_attr("SameSite") == "Lax"


@sqlite_only
def test_cookies_that_are_not_ours_sign_nobody_in(site):
    for name in ("authsrv-session", "authsrv-browser", "remember_token"):
        for value in (b"", b"x.y.z", b"1|\xc3\xa9", b'"\\000"'):
            cookie = name.encode() + b"=" + value
            assert site.http.get("/account", headers={"Cookie": cookie}).status_code == 303


def test_only_a_local_path_is_a_return_path():
    for path in ("/", "/agents?page=2", "/account/unlink?identity=email:a%2Bb@example.com"):
        assert local_path(path) == path
    elsewhere = ("//example.org", "/\\example.org", "/\t/example.org", "https://example.org")
    for path in (*elsewhere, "javascript:1", "agents", "/a\n", "/" + "a" * 501, "", None):
        assert local_path(path) == HOME


@sqlite_only
def test_every_way_in_and_out_stays_on_the_site(site):
    away, person = "//example.org", site.person()
    assert person.sign_in("ada@example.com", next=away).url.path == HOME
    assert person.http.get("/login", params={"next": away}).headers["Location"] == HOME
    assert person.post(f"/logout?next={away}").url.params["next"] == HOME


@sqlite_only
def test_confirming_never_switches_or_makes_an_account(site):
    key, person = Key(), site.person()
    person.sign_in_with_wallet(key)
    site.clock.advance(minutes=11)
    confirm = person.get("/login", link=1)
    assert "Confirm that it's you" in words(confirm)

    action = html.unescape(re.search(r'action="(/login\?[^"]+)"', confirm.text)[1])
    page = person.post(action, email="ada@example.com")
    reply = person.post(page.url, code=code_in(site.mailbox.wait_for("ada@example.com")))

    assert "not a sign-in method of this account" in words(reply)
    assert accounts(site) == [[key.identity]]
    assert is_signed_in(person)
