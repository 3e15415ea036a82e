"""Dynamic registration, and what the operator does to clients."""

import json
from dataclasses import replace

from sqlalchemy import insert

from authsrv.core.db import batches
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.web.forms import submitted
from authsrv.web.oauth import discovery
from tests.support.actors import CALLBACK, App, answer_in, words
from tests.support.bulk import prune_up_to_now
from tests.support.clients import DOCUMENT, error_in, tokens_in
from tests.support.marks import sqlite_only

METADATA, REDIRECT = "invalid_client_metadata", "invalid_redirect_uri"


def test_odd_bodies_register_and_the_reply_has_nothing_empty(site):
    for fields in [
        {},
        {"client_name": "", "scope": "", "grant_types": [], "jwks_uri": "", "logo_uri": ""},
        dict.fromkeys(("client_name", "token_endpoint_auth_method", "grant_types", "jwks")),
        {"client_name": "\0\u202e", "scope": ["mcp:read"], "contacts": 1},
        {"client_name": "x" * 5000, "grant_types": ["implicit", "authorization_code"]},
    ]:
        body = "\ufeff" + json.dumps({"redirect_uris": [CALLBACK], **fields})
        reply = site.http.post("/register", content=body)
        assert reply.status_code == 201, reply.text
        client = reply.json()
        assert not [name for name, value in client.items() if value in (None, "", [], {})]
        assert client["token_endpoint_auth_method"] == "client_secret_basic"
        assert client["grant_types"] == ["authorization_code", "refresh_token"]
        assert reply.headers["Cache-Control"] == "no-store"


@sqlite_only
def test_a_bad_body_gets_the_specs_error_and_stores_nothing(site):
    signs = {"token_endpoint_auth_method": "private_key_jwt"}
    for fields, error in [
        *(({"redirect_uris": uris}, REDIRECT) for uris in (None, [], CALLBACK, [1], ["data:,x"])),
        ({"redirect_uris": [CALLBACK] * 21}, REDIRECT),
        ({"redirect_uris": [CALLBACK + "x" * 900] * 20}, METADATA),
        ({"client_name": {}}, METADATA),
        ({"client_name": "\ud800"}, METADATA),
        ({"grant_types": ["client_credentials"]}, METADATA),
        ({"token_endpoint_auth_method": "client_secret_jwt"}, METADATA),
        (signs, METADATA),
        ({**signs, "jwks_uri": "http://app.example.com/keys"}, METADATA),
        ({**signs, "jwks": {"keys": [float("nan")]}}, METADATA),
    ]:
        body = json.dumps({"redirect_uris": [CALLBACK], **fields})
        assert error_in(site.http.post("/register", content=body)) == (400, error), fields
    for body in (b"", b"[]", b"a=b", b"\xff", b'{"jwks":' * 5000):
        assert error_in(site.http.post("/register", content=body)) == (400, METADATA)
    assert site.http.post("/register", content=b" " * 70_000).status_code == 413
    assert site.records("client", "list", "--all") == []


@sqlite_only
def test_registration_sets_no_privileged_field_and_no_ceiling(site, ada):
    claims = {"client_id": DOCUMENT, "client_secret": "mine", "kind": "operator"}
    app = site.register(**claims, approved_at="2020-01-01T00:00:00Z", scope="mcp:read")
    [stored] = site.records("client", "list", "--all")
    assert (stored["kind"], stored["approved_at"], app.secret) == ("registered", None, None)
    assert app.client_id.startswith("app_")
    granted = tokens_in(app.redeem(app.get_code(ada, scope="mcp:trade")))
    assert granted["scope"] == "mcp:read mcp:trade"


@sqlite_only
def test_one_address_can_register_only_so_fast(site, monkeypatch):
    a_minute, a_day = discovery.REGISTRATIONS
    monkeypatch.setattr(discovery, "REGISTRATIONS", (replace(a_minute, limit=2), a_day))
    site.register(), site.register()
    refused = site.http.post("/register", json={"redirect_uris": [CALLBACK]})
    assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)
    site.clock.advance(minutes=1)
    site.register()


def test_a_flood_is_pruned_and_every_client_in_use_is_kept(site, ada):
    approved, unused, deciding, blocked = (site.register() for _ in range(4))
    ada.post(f"/connections/{approved.connect(ada).id}/revoke", decision="allow")
    site.cli("client", "block", blocked.client_id)
    added = site.records("client", "add", "--name", "Ours", "--redirect-uri", CALLBACK)
    row = {"kind": ClientKind.REGISTERED, "name": "Flood", "redirect_uris": [], "public": True}
    with site.node.session.begin() as db:
        flood = [
            {"id": f"app_{n}", "created_at": site.clock(), **row} for n in range(3 * batches.SIZE)
        ]
        db.execute(insert(Client), flood)
    site.clock.advance(days=8)
    recent, consent = site.register(), deciding.authorize(ada)

    assert max(prune_up_to_now(site)) == batches.SIZE
    kept = {client["client_id"] for client in site.records("client", "list", "--all")}
    in_use = (approved, deciding, blocked, recent)
    assert kept == {added["client_id"], *(app.client_id for app in in_use)}
    tokens_in(deciding.redeem(answer_in(ada.approve(consent))["code"]))
    assert error_in(unused.refresh("rt-old")) == (401, "invalid_client")
    assert "Remove the connector from your app, then add it again" in words(unused.authorize(ada))


@sqlite_only
def test_the_operator_adds_a_client_by_hand(site, ada):
    added = site.records("client", "add", "--name", " Desk ", "--redirect-uri", f"{CALLBACK} ")
    app = App(site, added["client_id"], secret=added["client_secret"])
    assert "Added by authsrv" in words(app.authorize(ada))
    app.connect(ada)
    site.register()
    assert [client["name"] for client in site.records("client", "list")] == ["Desk"]

    for arguments, said in [
        (["add", "--name", "Desk"], "--redirect-uri"),
        (["add", "--name", "Desk", "--redirect-uri", "http://app.example/cb"], "https"),
        (["add", "--name", "x" * 61, "--redirect-uri", CALLBACK], "at most 60"),
        (["add", "--document", "-"], "JSON"),
        (["block", "app_gone"], "client list"),
        (["unpin", app.client_id], "not pinned"),
    ]:
        result = site.cli("client", *arguments, input="")
        assert result.exit_code != 0
        assert said in result.output


def test_blocking_stops_every_step_and_unblocking_revives_nothing(site, ada, app, web):
    bystander, blocked = app.connect(ada), web.publish(site)
    connected = blocked.connect(ada, agent_id=bystander.agent_id)
    code, consent = blocked.get_code(ada, agent_id=bystander.agent_id), blocked.authorize(ada)
    assert "Ended 2 connections" in site.cli("client", "block", DOCUMENT).output

    site.clock.advance(seconds=1)
    assert not site.resource.accepts(connected.access)
    assert site.resource.accepts(bystander.access)
    assert error_in(blocked.refresh(connected.refresh)) == (401, "invalid_client")
    assert error_in(blocked.redeem(code)) == (401, "invalid_client")
    assert ada.approve(consent).status_code == blocked.authorize(ada).status_code == 403
    assert "blocked this app" in words(ada.get("/connections", status="ended"))

    site.cli("client", "unblock", DOCUMENT)
    assert error_in(blocked.refresh(connected.refresh)) == (400, "invalid_grant")
    blocked.connect(ada, agent_id=bystander.agent_id)


def test_a_block_that_lands_during_an_approval_wins(site, ada, app, monkeypatch):
    def block_then_read_form():
        site.cli("client", "block", app.client_id)
        return submitted()

    page = app.authorize(ada)
    monkeypatch.setattr("authsrv.web.oauth.authorize.submitted", block_then_read_form)
    assert ada.approve(page).status_code == 403
    assert "Nothing is connected" in words(ada.get("/connections"))


@sqlite_only
def test_an_app_that_registers_with_no_redirect_is_told_how_to_get_access(site):
    """Gemini CLI does this after a 401 or a 403, and shows the error to its model."""
    refused = site.http.post("/register", json={"redirect_uris": []}).json()
    assert f"raise its access at {site.issuer}/connections" in refused["error_description"]
    assert "revoked, sign in again" in refused["error_description"]
