from tests.support.admin import fault, key_for, mail_to
from tests.support.marks import sqlite_only
from tests.support.writes import Trader

ADA = "/users/ada@example.com"


@sqlite_only
def test_a_linked_identity_reaches_the_existing_account_and_its_owner_is_told(site, ada, admin):
    agent_id = Trader.with_key(ada).agent_id
    mail_to(site)
    for _ in range(2):
        user = admin.post(f"{ADA}/identities", identity="external:did:privy:Ada")
    assert admin.get("/users/external:did:privy:Ada") == user == admin.get(f"/users/{user['id']}")
    [mail] = mail_to(site)
    assert "can now be used to sign in" in mail
    linked = admin.get("/events")["events"][-1]
    assert (linked["kind"], linked["actor"]) == ("identity.linked", "operator")
    made = admin.post("/keys", owner="external:did:privy:Ada", agent_id=agent_id)
    assert made["user_id"] == user["id"]


@sqlite_only
def test_linking_takes_an_identity_from_an_empty_account_but_from_no_other(site, ada, admin):
    site.sign_in("empty@example.com")
    admin.post("/keys", **key_for("external:bob"))
    for status, identity in [(409, "external:bob"), (400, "bob"), (400, "external:")]:
        reply = admin.call("POST", f"{ADA}/identities", {"identity": identity})
        assert fault(reply) == (status, "identity")
    assert site.cli("user", "link", "ada@example.com", "email:empty@example.com").exit_code == 0
    assert admin.get(ADA)["identities"] == ["email:ada@example.com", "email:empty@example.com"]
    assert admin.get("/events")["events"][-1]["actor"] == "operator"
    assert fault(admin.call("GET", "/users/nobody@example.com")) == (404, "user")


@sqlite_only
def test_revoking_disabling_and_enabling(site, ada, admin):
    for action in ("revoke", "disable"):
        key = ada.create_key()
        assert admin.post(f"{ADA}/{action}") == {"ended": 1}
        assert not site.resource.accepts(key)
    assert admin.get(ADA)["disabled_at"]
    assert ada.get("/connections").url.path != "/connections"
    admin.post(f"{ADA}/enable")
    assert site.sign_in("ada@example.com").create_key()
    by_token = [event["kind"] for event in admin.get("/events")["events"] if event["admin_token"]]
    ended = "connection.ended"
    assert by_token == ["user.revoked", ended, "user.disabled", ended, "user.enabled"]


def test_deleting_erases_the_user_and_keeps_their_agent_and_who_did_it(site, ada, admin):
    trader, user_id = Trader.unattended(ada, label="Ada's script"), admin.get(ADA)["id"]
    trader.ask()
    assert admin.call("DELETE", ADA).status_code == 204
    assert not site.resource.accepts(trader.token)
    assert fault(admin.call("DELETE", ADA)) == (404, "user")
    for path in ("/users", "/connections", "/agents", "/events", "/writes"):
        text = admin.call("GET", path).text
        assert not any(private in text for private in ("ada@", "Ada's", "Atlas", "ETH")), path
    events = admin.get("/events", user=user_id)["events"]
    assert [e["admin_token"] for e in events if e["kind"] == "user.deleted"] == ["backend"]
    assert admin.get(f"/connections/{trader.id}")["end_reason"] == "account_deleted"

    site.sign_in("heir@example.com")
    admin.post(f"/agents/{trader.agent_id}/transfer", to="heir@example.com")
    assert admin.post("/keys", owner="heir@example.com", agent_id=trader.agent_id)


@sqlite_only
def test_the_command_deletes_a_disabled_user_after_asking(site, ada, admin):
    admin.post(f"{ADA}/disable")
    assert site.cli("user", "delete", "ada@example.com", input="n").exit_code == 1
    assert admin.get(ADA)
    assert site.cli("user", "delete", "ada@example.com", "--yes").exit_code == 0
    assert admin.get("/users")["users"] == []


@sqlite_only
def test_a_transfer_ends_the_old_owners_access(site, ada, admin):
    trader, _ = Trader.with_key(ada), site.sign_in("bob@example.com")
    path, to_bob = f"/agents/{trader.agent_id}/transfer", {"to": "bob@example.com"}
    assert fault(admin.call("POST", path, {"to": "eve@example.com"})) == (404, "to")
    assert fault(admin.call("POST", "/agents/none/transfer", to_bob)) == (404, "agent_id")
    for _ in range(2):
        assert admin.call("POST", path, to_bob, {"Idempotency-Key": "sale"}).json() == {"ended": 1}
    assert not site.resource.accepts(trader.token)
    [agent] = admin.get("/agents", user="bob@example.com")["agents"]
    assert agent["id"] == trader.agent_id
    assert admin.get("/events")["events"][-1]["admin_token"] == "backend"


@sqlite_only
def test_an_agent_is_paused_and_its_owner_is_told_of_the_resume(site, ada, admin):
    trader = Trader.unattended(ada)
    admin.post(f"/agents/{trader.agent_id}/pause")
    assert trader.tries() == "WRITES_PAUSED"
    assert admin.get("/agents")["agents"][0]["paused_at"]
    mail_to(site)
    admin.post(f"/agents/{trader.agent_id}/resume")
    assert trader.tries() == "run"
    [mail] = mail_to(site)
    assert "resumed trading" in mail
    assert fault(admin.call("POST", "/agents/none/pause")) == (404, "agent_id")


@sqlite_only
def test_an_export_is_what_its_user_would_download(site, ada, admin):
    trader = Trader.unattended(ada)
    trader.ask()
    Trader.unattended(site.sign_in("bob@example.com")).ask()
    exported = admin.get(f"{ADA}/export")
    assert [write["connection_id"] for write in exported["writes"]] == [trader.id]
    assert exported == ada.get("/account/export").json()
    assert fault(admin.call("GET", "/users/external:nobody/export")) == (404, "user")


@sqlite_only
def test_an_owner_is_told_of_a_transfer_even_if_nothing_was_connected(site, admin):
    made = admin.post("/keys", **key_for())
    admin.ok("DELETE", f"/connections/{made['id']}")
    site.sign_in("bob@example.com")
    mail_to(site)
    for _ in range(2):
        assert admin.post("/agents/1042/transfer", to="bob@example.com") == {"ended": 0}
    [mail] = mail_to(site)
    assert '"Atlas" to another account' in mail


@sqlite_only
def test_deleting_erases_the_replies_that_were_kept_for_repeats(site, admin):
    calls = [
        ("/keys", key_for()),
        (f"{ADA}/identities", {"identity": "external:42"}),
        ("/keys", key_for("bob@example.com", agent_id="bobs")),
    ]

    def send_all():
        return [
            admin.call("POST", path, body, {"Idempotency-Key": str(number)})
            for number, (path, body) in enumerate(calls)
        ]

    first = send_all()
    admin.ok("DELETE", ADA)
    *adas, bobs = send_all()
    assert [reply.status_code for reply in adas] == [404, 404]
    assert bobs.text == first[-1].text
    assert len(admin.get("/users")["users"]) == 1
