import hashlib
from datetime import timedelta
from functools import partial

import pytest

from authsrv.domain.agents.agents import create_agent
from tests.support.admin import Admin, fault, key_for, mail_to
from tests.support.backend import ExampleBackend
from tests.support.keys import claims, import_keys, keys_api, old_key
from tests.support.marks import pooled_too, sqlite_only
from tests.support.site import in_parallel
from tests.support.writes import verdict

TRADES = {"scope": "mcp:trade", "confirm": "never", "daily_limit": 100}


def test_a_key_has_the_operators_prefix_expiry_and_limits(site, admin):
    made = admin.post("/keys", **key_for(prefix="sk_live_", expires_in=900, **TRADES))
    key = made["agent_api_key"]
    assert (key[:8], len(key), made["ends_with"]) == ("sk_live_", 51, key[-4:])
    assert claims(site, key)["connection_id"] == made["id"]
    [mail] = mail_to(site)
    tries = [verdict(site.resource.write(key, amount).json()) for amount in ("60", "61")]
    assert tries == ["run", "POLICY_DAILY_LIMIT"]
    assert "A key was made" in mail
    assert "This was done by" in mail
    assert key not in mail
    events = admin.get("/events", user="ada@example.com")["events"]
    assert [(event["kind"], event["actor"]) for event in events if event["admin_token"]] == [
        (kind, "operator") for kind in ("identity.linked", "agent.created", "connection.opened")
    ]
    site.clock.advance(seconds=900)
    assert not site.resource.accepts(key)
    admin.ok("DELETE", f"/connections/{made['id']}")
    assert admin.get(f"/connections/{made['id']}")["end_reason"] == "expired"


@sqlite_only
def test_a_key_that_would_raise_its_agents_limit_is_a_conflict(admin):
    admin.post("/keys", **key_for(**TRADES))
    refused = admin.call("POST", "/keys", key_for(**TRADES | {"daily_limit": 101}))
    assert (refused.status_code, refused.json()["error"]) == (409, "conflict")


@sqlite_only
def test_by_default_a_key_only_reads_and_leaves_the_daily_limit_alone(site, admin):
    made = admin.post("/keys", **key_for(prefix="sk", daily_limit=5))
    assert (made["scope"], made["confirm"], made["daily_limit"]) == ("mcp:read", "site", None)
    assert made["agent_api_key"].startswith("sk-")


@sqlite_only
def test_an_address_that_begins_like_a_users_id_is_an_address(site, admin):
    user_id = admin.post("/keys", **key_for("usr_bob@example.com"))["user_id"]
    assert site.list_agents({"1042": "usr_bob@example.com"}) == {"1042": user_id}
    assert admin.post("/keys", **key_for(user_id))["identity"] == "email:usr_bob@example.com"


@sqlite_only
@pytest.mark.parametrize("word", ["new", "registry"])
def test_no_new_agent_gets_an_id_that_means_something_else_in_a_form(site, admin, word):
    assert fault(admin.call("POST", "/keys", key_for(agent_id=word))) == (400, "agent_id")
    assert "id cannot be" in import_keys(site, [(old_key(), word, "ada@example.com")]).output
    assert admin.get("/agents")["agents"] == []


@sqlite_only
def test_an_agent_that_has_such_an_id_already_still_gets_keys(site, admin):
    user_id = admin.post("/keys", **key_for())["user_id"]
    with site.node.session.begin() as db:
        create_agent(db, user_id, "Old", site.clock(), "new")
    made, imported = admin.post("/keys", **key_for(agent_id="new"))["agent_api_key"], old_key()
    assert import_keys(site, [(imported, "new", "ada@example.com")]).exit_code == 0
    assert claims(site, made)["agent_id"] == claims(site, imported)["agent_id"] == "new"


def test_an_adopted_secret_works_and_cannot_be_brought_back(site, admin):
    plain, hashed = old_key(), old_key()
    made = admin.post("/keys", **key_for(key=f" {plain}\n"))
    admin.post("/keys", **key_for(key_sha256=hashlib.sha256(hashed.encode()).hexdigest()))
    assert made["agent_api_key"] is None
    assert site.resource.accepts(plain)
    assert site.resource.accepts(hashed)
    minted = admin.post("/keys", **key_for())["agent_api_key"]
    admin.ok("DELETE", f"/connections/{made['id']}")
    for key in (plain, minted):
        assert fault(admin.call("POST", "/keys", key_for(key=key))) == (409, "key")
    assert not site.resource.accepts(plain)


@sqlite_only
def test_a_bootstrap_token_makes_keys_for_fifteen_minutes(site, admin):
    token = admin.post("/bootstrap-tokens", **key_for())["bootstrap_token"]
    [mail] = mail_to(site)
    assert "A bootstrap token was made" in mail
    assert claims(site, keys_api(site, token).json()["agent_api_key"])["agent_id"] == "1042"
    site.clock.advance(minutes=15)
    assert keys_api(site, token).status_code == 401


@sqlite_only
def test_bad_input_names_its_field_and_changes_nothing(site, admin):
    admin.post("/keys", **key_for("bob@example.com", agent_id="bobs", **TRADES))
    site.cli(
        "user",
        "disable",
        admin.post("/keys", **key_for("eve@example.com", agent_id="eves"))["user_id"],
    )
    before, key = admin.get("/events"), old_key()
    yesterday = (site.clock() - timedelta(days=1)).isoformat()
    for field, status, changes in [
        ("owner", 400, {"owner": "ada"}),
        ("owner", 404, {"owner": "usr_nobody"}),
        ("owner", 403, {"owner": "eve@example.com"}),
        ("agent_id", 400, {"agent_id": "a\0"}),
        ("agent_id", 400, {"agent_id": " "}),
        ("agent_id", 404, {"agent_name": None}),
        ("agent_id", 404, {"agent_id": "bobs"}),
        ("agent_id", 404, {"agent_id": "eip155:1:0x00:1"}),
        ("agent_name", 400, {"agent_name": " "}),
        ("resource", 404, {"resource": "https://other.example.com/mcp"}),
        ("label", 400, {"label": "x" * 61}),
        ("scope", 400, {"scope": "admin"}),
        ("confirm", 400, {"confirm": "maybe"}),
        ("daily_limit", 400, {**TRADES, "daily_limit": None}),
        ("daily_limit", 400, {**TRADES, "daily_limit": -1}),
        (
            "daily_limit",
            409,
            {**TRADES, "owner": "bob@example.com", "agent_id": "bobs", "daily_limit": 101},
        ),
        ("write_limit", 400, {"write_limit": "1k"}),
        ("write_limit", 400, {"write_limit": ""}),
        ("write_limit", 400, {"write_limit": True}),
        ("tools", 400, {"tools": ["place_ordre"]}),
        ("tools", 400, {"tools": []}),
        ("expires_at", 400, {"expires_at": yesterday}),
        ("expires_at", 400, {"expires_at": "9999-12-31T23:59:59-10:00"}),
        ("expires_in", 400, {"expires_in": 0}),
        ("expires_in", 400, {"expires_in": 60, "expires_at": "2040-01-01T00:00:00Z"}),
        ("prefix", 400, {"prefix": "sk live"}),
        ("prefix", 400, {"prefix": "sk", "key": key}),
        ("key", 400, {"key": "hunter2"}),
        ("key", 400, {"key": key, "label": key}),
        ("key", 400, {"key": key, "agent_id": key}),
        ("key_sha256", 400, {"key_sha256": "abc"}),
        ("dailylimit", 400, {"dailylimit": 5}),
    ]:
        assert fault(admin.call("POST", "/keys", key_for(**changes))) == (status, field), changes
    assert admin.get("/events") == before
    assert len(admin.get("/users")["users"]) == len(admin.get("/agents")["agents"]) == 2


@sqlite_only
def test_the_agents_api_decides_whose_agent_it_is(make_site):
    with ExampleBackend() as backend:
        site = make_site(agents_url=backend.url, agents_token=backend.token)
        admin, body = Admin(site), {"owner": "external:did:privy:Ada", "agent_id": "1042"}
        backend.put("1042", "external:bob")
        assert fault(admin.call("POST", "/keys", body)) == (404, "agent_id")
        assert admin.get("/users")["users"] == []

        backend.put("1042", body["owner"])
        again = partial(admin.call, "POST", "/keys", body, {"Idempotency-Key": "1"})
        with backend.down():
            assert again().status_code == 503
        site.clock.advance(minutes=5)
        key = again().json()["agent_api_key"]
        assert import_keys(site, [(imported := old_key(), "1042", body["owner"])]).exit_code == 0
        assert claims(site, key)["sub"] == claims(site, imported)["sub"]

        backend.put("1042", "external:bob")
        site.resource.api("/agents/1042/recheck")
        assert not site.resource.accepts(key)


@pooled_too
def test_racing_repeats_of_an_idempotency_key_get_one_key(site, admin):
    admin.get("/users")
    send = partial(admin.call, "POST", "/keys", key_for(), {"Idempotency-Key": "order-7"})
    replies = in_parallel(*[send] * 4)
    assert {(reply.status_code, reply.text) for reply in replies} == {(201, replies[0].text)}
    assert sum("Idempotent-Replayed" in reply.headers for reply in replies) == 3
    assert len(admin.get("/connections")["connections"]) == len(mail_to(site)) == 1


@sqlite_only
def test_an_idempotency_key_is_for_one_token_and_one_request(site, admin, tmp_path):
    def send(caller, body, key="order-7"):
        return caller.call("POST", "/keys", body, {"Idempotency-Key": key})

    assert send(admin, key_for(scope="admin")).status_code == 400  # which is not remembered
    key = send(admin, key_for()).json()["agent_api_key"]
    assert send(admin, dict(reversed(key_for().items()))).json()["agent_api_key"] == key
    assert fault(send(admin, key_for(label="Other"))) == (422, "Idempotency-Key")
    assert fault(send(admin, key_for(), "x" * 256)) == (400, "Idempotency-Key")
    assert send(Admin(site, "other"), key_for()).json()["agent_api_key"] != key
    assert key.encode() not in b"".join(file.read_bytes() for file in tmp_path.glob("authsrv.db*"))
