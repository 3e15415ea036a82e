"""/api/v1/keys, for the holder of a bootstrap token and nobody else."""

import re

from authsrv.domain.accounts.users import lock_user
from tests.support.backend import ExampleBackend
from tests.support.keys import claims, enable_onboarding, keys_api, onboard, refusal, unended
from tests.support.marks import sqlite_only
from tests.support.site import in_parallel

INVALID = (401, "invalid_token")


def test_it_makes_lists_and_revokes_keys_for_its_agent(site):
    enable_onboarding(site, "--scope", "mcp:trade")
    made = onboard(site)
    token = made["bootstrap_token"]
    reply = keys_api(site, token, label="Cron", expires_in=3600)
    key = reply.json()
    assert reply.status_code == 201
    expected = {"agent_id": made["agent_id"], "scope": "mcp:read", "connection_id": key["id"]}
    assert claims(site, key["agent_api_key"]).items() >= expected.items()
    site.mailbox.wait_for("bot@example.com", containing='"Cron"')

    first, second = keys_api(site, token, "GET").json()["keys"]
    assert second == {name: value for name, value in key.items() if name != "agent_api_key"}
    assert first["ends_with"] == made["agent_api_key"][-4:]
    assert keys_api(site, token, "DELETE", f"/{first['id']}").status_code == 204
    assert not site.resource.accepts(made["agent_api_key"])
    assert keys_api(site, token, "GET").json()["keys"] == [second]

    site.clock.advance(minutes=15)
    assert refusal(keys_api(site, token)) == INVALID
    assert site.resource.accepts(key["agent_api_key"])
    site.clock.advance(minutes=45)
    assert not site.resource.accepts(key["agent_api_key"])


@sqlite_only
def test_no_key_is_made_above_the_onboarding_scope_that_the_owner_was_told(site, ada, app):
    agent_id = app.connect(ada).agent_id
    token = ada.create_bootstrap_token(agent_id)
    key = keys_api(site, token).json()["agent_api_key"]
    assert refusal(keys_api(site, token, scope="mcp:trade")) == (403, "insufficient_scope")
    assert refusal(keys_api(site, token, scope="setup")) == (400, "invalid_scope")
    enable_onboarding(site)
    assert refusal(keys_api(site, token, scope="mcp:trade")) == (403, "insufficient_scope")
    enable_onboarding(site, "--scope", "mcp:trade")
    assert refusal(keys_api(site, token, scope="mcp:trade")) == INVALID
    assert site.resource.accepts(key)
    stale = ada.post("/keys/bootstrap", agent_id=agent_id, ceiling="mcp:read")
    assert (stale.status_code, "btp-" in stale.text) == (400, False)
    assert "can now do more" in stale.text
    unfolded = re.compile(r" open>\s*<summary>Need a bootstrap token")
    assert unfolded.search(stale.text)
    assert not unfolded.search(ada.get("/keys/new").text)
    token = ada.create_bootstrap_token(agent_id)
    assert keys_api(site, token, scope="mcp:trade").json()["scope"] == "mcp:trade"


@sqlite_only
def test_an_unknown_scope_is_answered_with_only_those_that_the_token_can_give(site):
    enable_onboarding(site)
    reply = keys_api(site, onboard(site)["bootstrap_token"], scope="trade")
    assert reply.json()["error_description"] == "The scope must be one of mcp:read."


@sqlite_only
def test_its_keys_share_the_agents_limit_and_only_onboarding_makes_them_unattended(site, ada):
    site.resource.declare_writes()
    enable_onboarding(site, "--scope", "mcp:trade", "--confirm", "never", "--daily-limit", "15")
    made = onboard(site, ada.email)

    def write_with_a_key_from(token, amount):
        key = keys_api(site, token, scope="mcp:trade").json()["agent_api_key"]
        return site.resource.write(key, amount).json()["status"]

    assert write_with_a_key_from(made["bootstrap_token"], "10") == "run"
    assert write_with_a_key_from(made["bootstrap_token"], "10") == "refused"
    assert write_with_a_key_from(ada.create_bootstrap_token(made["agent_id"]), "1") == "confirm"


@sqlite_only
def test_no_other_credential_reaches_the_keys(site, ada, app):
    connected = app.connect(ada, scope="mcp:trade")
    key = ada.create_key(agent_id=connected.agent_id, scope="mcp:trade")
    calls = [("POST", ""), ("GET", ""), ("DELETE", f"/{claims(site, key)['connection_id']}")]
    tokens = [key, connected.access, connected.refresh, app.get_code(ada), "btp-unknown", "a=b"]
    for method, path in calls:
        for token in tokens:
            assert refusal(keys_api(site, token, method, path)) == INVALID
        assert refusal(site.resource.api(f"/keys{path}", method)) == INVALID
        garbled = {b"Authorization": b"Basic \xe9"}
        assert refusal(site.http.request(method, f"/api/v1/keys{path}", headers=garbled)) == INVALID
        assert refusal(ada.http.request(method, f"/api/v1/keys{path}")) == INVALID

    stranger = site.person()
    stranger.http.headers["Authorization"] = f"Bearer {key}"
    for path in ("/keys/new", "/keys/bootstrap"):
        assert stranger.post(path, label="More", agent_id=connected.agent_id).url.path == "/login"
    assert site.resource.accepts(key)


def test_it_sees_only_the_keys_of_its_own_agent_and_server(site, ada, app):
    connected = app.connect(ada)
    token = ada.create_bootstrap_token(connected.agent_id)
    other = site.add_resource("https://other.example.com/mcp")
    out_of_reach = [
        (site.resource, connected.access),
        (site.resource, ada.create_key(agent_name="Second")),
        (site.resource, site.sign_in("bob@example.com").create_key()),
        (other, ada.create_key(other, agent_id=connected.agent_id)),
    ]
    assert keys_api(site, token, "GET").json() == {"keys": []}
    for resource, secret in out_of_reach:
        connection_id = resource.introspect(secret).json()["connection_id"]
        assert keys_api(site, token, "DELETE", f"/{connection_id}").status_code == 404
        assert resource.accepts(secret)
    assert not other.accepts(token)


def test_a_request_that_a_transfer_overtakes_makes_no_key(site, ada, app, monkeypatch):
    site.sign_in("bob@example.com")
    agent_id = app.connect(ada).agent_id
    token = ada.create_bootstrap_token(agent_id)

    def after_a_transfer(*arguments):  # by now the token has been judged good
        assert site.cli("agent", "transfer", agent_id, "--to", "bob@example.com").exit_code == 0
        return lock_user(*arguments)

    monkeypatch.setattr("authsrv.domain.keys.bootstrap.lock_user", after_a_transfer)
    assert keys_api(site, token).status_code == 404
    assert unended(site) == []
    assert refusal(keys_api(site, token)) == INVALID


def test_a_request_that_a_revocation_overtakes_makes_no_key(site, ada, app, monkeypatch):
    token = ada.create_bootstrap_token(app.connect(ada).agent_id)

    def after_a_revocation(*arguments):
        in_parallel(lambda: site.resource.api("/connections/revoke", token=token))
        return lock_user(*arguments)

    monkeypatch.setattr("authsrv.domain.keys.bootstrap.lock_user", after_a_revocation)
    assert refusal(keys_api(site, token)) == INVALID
    assert unended(site) == ["Chat"]


@sqlite_only
def test_it_cannot_flood_its_owner_with_keys_and_mail(site, ada, app):
    token = ada.create_bootstrap_token(app.connect(ada).agent_id)
    assert [keys_api(site, token).status_code for _ in range(21)] == [201] * 20 + [429]


@sqlite_only
def test_it_works_for_an_agent_of_the_operators_api_until_that_is_sold(make_site):
    with ExampleBackend() as backend:
        site = make_site(agents_url=backend.url, agents_token=backend.token)
        backend.put("a1", "email:ada@example.com")
        token = site.sign_in("ada@example.com").create_bootstrap_token("a1")
        assert claims(site, keys_api(site, token).json()["agent_api_key"])["agent_id"] == "a1"
        backend.put("a1", "email:bob@example.com")
        site.resource.api("/agents/a1/recheck")
        assert refusal(keys_api(site, token)) == INVALID


@sqlite_only
def test_malformed_requests_make_no_key(site, ada, app):
    token = ada.create_bootstrap_token(app.connect(ada).agent_id)
    for body in [{"label": " "}, {"label": "x" * 61}, {"expires_in": 0}, {"agent_id": "another"}]:
        assert keys_api(site, token, **body).status_code == 400, body
    assert keys_api(site, token, "DELETE", "/con_%00").status_code in (400, 404)
    assert keys_api(site, token, "GET").json() == {"keys": []}
