from tests.support.admin import Admin, fault, key_for, mail_to
from tests.support.keys import claims
from tests.support.marks import sqlite_only
from tests.support.statements import statements_of
from tests.support.writes import Trader, trading_site


def test_the_list_has_ended_connections_with_their_reasons(site, ada, app, admin):
    connected = app.connect(ada)
    site.clock.advance(seconds=1)
    mine, theirs = Trader.with_key(ada), Trader.with_key(site.sign_in("bob@example.com"))
    mine.post("revoke")
    for one in (connected.id, mine.id, connected.id):
        assert admin.call("DELETE", f"/connections/{one}").status_code == 204
    assert not site.resource.accepts(connected.access)

    listed = admin.get("/connections", user="Ada@Example.com")["connections"]
    assert [(one["id"], one["end_reason"]) for one in listed] == [
        (mine.id, "revoked"),
        (connected.id, "revoked_by_operator"),
    ]
    assert admin.get("/connections", status="ended")["connections"] == listed
    for only in ({"status": "live"}, {"agent_id": theirs.agent_id}):
        assert [one["id"] for one in admin.get("/connections", **only)["connections"]] == [
            theirs.id
        ]
    ended = admin.get("/events")["events"][-1]
    assert (ended["kind"], ended["admin_token"]) == ("connection.ended", "backend")


def test_pages_hold_each_record_once(site, admin):
    for number in range(5):
        admin.post("/keys", **key_for(f"external:{number}", agent_id=f"agent/{number}"))
    for name in ("connections", "users", "agents"):
        pages = [admin.get(f"/{name}", limit=2)]
        while pages[-1]["next"]:
            pages.append(admin.get(f"/{name}", limit=2, after=pages[-1]["next"]))
        assert [len(page[name]) for page in pages] == [2, 2, 1]
        assert [one for page in pages for one in page[name]] == admin.get(f"/{name}")[name]


@sqlite_only
def test_naming_the_user_keeps_a_call_to_their_connections(site, ada, admin):
    trader = Trader.with_key(ada)
    for method, body in [("GET", None), ("PATCH", {"scope": "mcp:read"}), ("DELETE", None)]:
        reply = admin.call(method, f"/connections/{trader.id}", body, user="external:bob")
        assert fault(reply) == (404, "connection_id")
    assert admin.get(f"/connections/{trader.id}", user="ada@example.com")["scope"] == "mcp:trade"


def test_a_change_holds_at_once_and_the_owner_is_told_of_a_looser_one(site, ada, admin):
    trader = Trader.unattended(ada, write_limit="50")
    path = f"/connections/{trader.id}"
    mail_to(site)
    changed = admin.ok("PATCH", path, {"write_limit": 20.5, "expires_in": 7200})
    assert (changed["write_limit"], changed["daily_limit"]) == ("20.50", "100.00")
    assert trader.tries("21") != "run"
    assert mail_to(site) == []

    for looser, told in [
        ({"write_limit": None}, "no limit (was $20.50)"),
        ({"daily_limit": "500"}, "$500.00 (was $100.00)"),
        ({"expires_in": 7260}, "more access"),
    ]:
        admin.ok("PATCH", path, looser)
        [mail] = mail_to(site)
        assert told in mail
    assert trader.tries("400") == "run"
    admin.ok("PATCH", path, {"scope": "mcp:read"})
    assert claims(site, trader.token)["scope"] == "mcp:read"
    admin.ok("PATCH", path, {"scope": "mcp:trade"})
    [mail] = mail_to(site)
    assert "more access" in mail
    events = admin.get("/events")["events"]
    changes = {(e["actor"], e["admin_token"]) for e in events if e["kind"] == "connection.limited"}
    assert changes == {("operator", "backend")}
    trader.change(write_limit="5")  # on the thread that has just served the operator
    assert admin.get("/events")["events"][-1]["actor"] == "user"


@sqlite_only
def test_a_bad_change_names_its_field_and_changes_nothing(site, ada, app, admin):
    key = Trader.unattended(ada)
    chat = Trader.with_app(ada, app, agent_id=key.agent_id)
    before = admin.get("/connections")
    for trader, field, value in [
        (chat, "confirm", "never"),
        (chat, "confirm", None),
        (chat, "daily_limit", None),
        (key, "daily_limit", None),
        (key, "scope", "root"),
        (key, "scope", None),
        (key, "expires_at", "2001-01-01T00:00:00Z"),
    ]:
        reply = admin.call("PATCH", f"/connections/{trader.id}", {"write_limit": 1, field: value})
        assert fault(reply) == (400, field)
    assert admin.get("/connections") == before
    key.post("revoke")
    assert fault(admin.call("PATCH", f"/connections/{key.id}", {})) == (409, "connection_id")


@sqlite_only
def test_the_operator_needs_no_passkey_where_the_owner_would(make_site):
    site = trading_site(make_site, require_passkey=True, issuer="http://localhost:8000")
    admin = Admin(site)
    made = admin.post("/keys", **key_for(scope="mcp:trade", daily_limit=5))
    assert (
        admin.ok("PATCH", f"/connections/{made['id']}", {"daily_limit": 9})["daily_limit"] == "9.00"
    )


@sqlite_only
def test_null_lifts_an_end_under_either_name(admin):
    for field in ("expires_at", "expires_in"):
        made = admin.post("/keys", **key_for(expires_in=900))
        assert admin.ok("PATCH", f"/connections/{made['id']}", {field: None})["expires_at"] is None


@sqlite_only
def test_listing_ended_connections_does_not_read_the_live_ones(site, admin):
    with statements_of(site) as seen:
        admin.get("/connections?status=ended")
    query, parameters = next(one for one in seen if "FROM connections" in one[0])
    with site.node.engine.connect() as db:
        plan = db.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", parameters).all()
    assert "ix_connections_with_end" in str(plan)
