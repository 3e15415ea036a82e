"""The log says why a request was refused, and holds no secret."""

import json
import logging

import pytest

from authsrv.core.logs import JsonLines, PlainLines
from authsrv.web import access_log
from tests.support.marks import sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def logged(caplog):
    """Return a function that gives the newest line about a refusal."""
    caplog.set_level(logging.INFO, access_log.log.name)

    def newest(formatter=JsonLines):
        record = [one for one in caplog.records if "error" in getattr(one, "fields", {})][-1]
        caplog.clear()
        line = formatter().format(record)
        return json.loads(line) if formatter is JsonLines else line

    return newest


def test_token_refusals_read_the_same_and_the_log_tells_them_apart(site, ada, app, logged):
    other, code = site.register(), app.get_code(ada)
    [connection] = site.records("user", "connections", ada.email)
    wrong_verifier, messages = "v" * 43, set()
    for ask, cause, client in [
        (lambda: app.redeem(code, code_verifier=wrong_verifier), "code_verifier", app),
        (lambda: app.redeem(code, redirect_uri="https://app.example.com/x"), "redirect_uri", app),
        (lambda: other.redeem(code), f"issued to {app.client_id}", other),
        (lambda: app.refresh(code), "kind code", app),
    ]:
        messages.add(ask().text)
        line = logged()
        assert cause in line["cause"]
        assert (line["error"], line["client_id"]) == ("invalid_grant", client.client_id)
        assert line["connection_id"] == connection["connection_id"]
        assert not [secret for secret in (code, wrong_verifier) if secret in str(line)]
    assert len(messages) == 1

    app.refresh("rt-unknown")
    assert "refresh_token is unknown" in logged(PlainLines)
    site.clock.advance(minutes=2)
    app.redeem(code)
    assert "expired" in logged()["cause"]


def test_a_replay_and_an_ended_connection_are_named(site, ada, app, logged):
    old = app.connect(ada).refresh
    newest = app.refresh(app.refresh(old).json()["refresh_token"]).json()["refresh_token"]
    site.clock.advance(minutes=3)
    app.refresh(old)
    assert "was reused" in logged()["cause"]
    app.refresh(newest)
    assert "connection ended" in logged()["cause"]


def test_a_secret_in_the_wrong_field_is_not_logged(site, logged):
    app = site.register(token_endpoint_auth_method="client_secret_post")
    app.refresh("rt-unknown", client_id=app.secret, client_secret=app.client_id)
    line = logged()
    assert line["error"] == "invalid_client"
    assert app.secret not in str(line)

    assert app.post("/token", grant_type=app.secret).json()["error"] == "unsupported_grant_type"
    line = logged()
    assert line["error"] == "unsupported_grant_type"
    assert app.secret not in str(line)


def test_refusals_on_a_form_or_sent_back_to_an_app_are_logged(site, logged):
    site.person().post("/login", email="ada")
    assert "Check the email address" in logged()["cause"]

    app = site.register(redirect_uris=["http://127.0.0.1/callback"])
    assert app.authorize(site.person(), code_challenge=None).is_redirect
    line = logged()
    assert "PKCE" in line["cause"]
    assert line["client_id"] == app.client_id

    site.person().post("/login", email="ada@example.com", csrf_token=None)
    assert "CSRF token is missing" in logged()["cause"]


def test_a_code_entered_in_another_browser_is_logged_as_that(site, logged):
    page, code = site.person().ask_for_code("ada@example.com")
    site.person().post(page.url, code=code)
    assert "another browser" in logged()["cause"]


def test_a_refusal_by_the_front_is_logged(make_site, logged):
    site = make_site(listen=True)
    site.http.post("/introspect", data={"other": "x"}, auth=site.resource.auth)
    assert "Send token once" in logged()["cause"]


def test_a_flashed_refusal_is_logged(make_site, logged):
    site = make_site(google_client_id="id", google_client_secret="secret")
    site.person().get("/login/google/callback", state="unknown")
    assert "unknown" in logged()["cause"]


def test_a_name_in_a_message_stays_out_of_the_log(site, ada, app, logged):
    app.connect(ada, agent_name="Nest egg")
    assert "Nest egg" in ada.post("/account/delete").text
    assert "Archive “…” first" in logged()["cause"]


def test_a_resource_with_an_old_secret_is_named(site, caplog):
    caplog.set_level(logging.INFO, "authsrv")
    site.http.post("/introspect", data={"token": "x"}, auth=(site.resource.client_id, "rs-old"))
    assert site.resource.client_id in caplog.records[-1].fields["cause"]
