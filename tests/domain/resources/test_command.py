"""`authsrv resource`."""

import json

from authsrv.core.cluster import Heartbeat
from tests.support.actors import Resource, answer_in, words
from tests.support.clients import error_in, tokens_in
from tests.support.marks import both_databases, sqlite_only

pytestmark = sqlite_only

URL = "https://new.example/mcp"


def scope(name, writes=False):
    return {"name": name, "label": name.title(), "description": f"May {name}.", "writes": writes}


def resource_from(site, record):
    return Resource(site, record["resource"], record["client_id"], record["client_secret"])


def test_add_prints_working_settings_once(site):
    lines = site.cli("resource", "add", " HTTPS://New.example:443/mcp/ ").stdout.splitlines()
    settings = dict(line.split("=") for line in lines if not line.startswith("#"))
    assert (settings["AUTHSRV_ISSUER"], settings["AUTHSRV_RESOURCE"]) == (site.issuer, URL)
    secret = settings["AUTHSRV_CLIENT_SECRET"]
    assert not Resource(site, URL, settings["AUTHSRV_CLIENT_ID"], secret).accepts("at-unknown")
    listed = site.cli("resource", "list").output
    assert URL in listed
    assert " mcp:read mcp:trade " in listed
    assert secret not in listed


def test_with_no_issuer_set_it_prints_that_of_the_running_server(site):
    def printed():
        return site.records("resource", "rotate", site.resource.url)["issuer"]

    del site.environment["AUTHSRV_ISSUER"]
    assert printed() == "http://127.0.0.1:8000"
    Heartbeat(site.node).announce()
    assert printed() == site.issuer != "http://127.0.0.1:8000"


def test_bad_input_is_named_and_registers_nothing(site, tmp_path):
    def scopes(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return ["add", URL, "--scopes", path]

    for arguments, said in [
        (["add", "new.example/mcp"], "scheme"),
        (["add", "http://new.example/mcp"], "https"),
        (["add", f"{site.resource.url}/"], "already registered"),
        (["rotate", URL], "not registered"),
        (["remove", URL], "not registered"),
        (scopes(b"[{"), "JSON"),
        (scopes("[]".encode("utf-16")), "UTF-8"),
        (scopes([]), "at least 1"),
        (scopes([scope("two words")]), "name"),
        (scopes([scope("setup")]), "reserved"),
        (scopes([scope("pay", True), scope("view")]), "must come last"),
    ]:
        result = site.cli("resource", *arguments)
        assert result.exit_code == 1, arguments
        assert said in result.output
    assert len(site.records("resource", "list")) == 1


def test_a_resource_may_have_scopes_of_its_own(site, ada, app, tmp_path):
    path = tmp_path / "scopes.json"
    path.write_text(json.dumps([scope("view"), scope("plan"), scope("pay", True)]), "utf-8-sig")
    added = resource_from(site, site.records("resource", "add", URL, "--scopes", path))
    consent = app.authorize(ada, resource=URL, scope="plan")
    assert "May pay." in words(consent)
    assert ada.approve(consent, scope="mcp:read").status_code == 400
    tokens = tokens_in(app.redeem(answer_in(ada.approve(consent, scope="plan"))["code"]))
    assert (
        tokens["scope"] == added.introspect(tokens["access_token"]).json()["scope"] == "view plan"
    )


@both_databases
def test_rotating_keeps_connections_and_removing_ends_them_for_good(site, ada, app):
    connected, consent, url = app.connect(ada), app.authorize(ada), site.resource.url
    rotated = resource_from(site, site.records("resource", "rotate", url))
    assert site.resource.introspect(connected.access).status_code == 401
    assert rotated.accepts(connected.access)

    assert "Ended 1 connection" in site.cli("resource", "remove", url).output
    assert rotated.introspect(connected.access).status_code == 401
    again = resource_from(site, site.records("resource", "add", url))
    assert not again.accepts(connected.access)
    assert error_in(app.refresh(connected.refresh)) == (400, "invalid_grant")
    assert ada.approve(consent).status_code == 410


def test_onboarding_refuses_a_blank_limit(site):
    result = site.cli("resource", "onboarding", site.resource.url, "--monthly-limit", "")
    assert (result.exit_code, "--monthly-limit is blank" in result.output) == (2, True)


def test_onboarding_answers_an_unknown_scope_with_those_that_it_takes(site):
    result = site.cli("resource", "onboarding", site.resource.url, "--scope", "trade")
    assert "must be one of mcp:read, mcp:trade." in result.output
