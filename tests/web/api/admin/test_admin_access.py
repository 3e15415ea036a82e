"""Who can call the admin API."""

import re

from tests.support.admin import Admin, fault, key_for
from tests.support.marks import sqlite_only

pytestmark = sqlite_only


def admin_routes(site):
    found = [
        (method, re.sub("<.*?>", "x", rule.rule))
        for rule in site.flask.url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if rule.rule.startswith("/api/v1/admin/")
    ]
    assert len(found) > 10
    return found


def statuses(site, headers):
    return {
        (method, path): site.http.request(method, path, headers=headers).status_code
        for method, path in admin_routes(site)
    }


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_no_other_credential_reaches_it(site, ada, app, admin):
    made = admin.post("/bootstrap-tokens", **key_for())
    for token in ("", made["bootstrap_token"], ada.create_key(), app.connect(ada).access):
        assert set(statuses(site, bearer(token)).values()) == {401}
    assert site.http.get("/api/v1/admin/users", auth=site.resource.auth).status_code == 401
    assert not site.resource.accepts(admin.token)


def test_each_kind_of_token_has_only_its_own_calls(site, admin):
    def allowed(caller):
        answers = statuses(site, bearer(caller.token))
        return {route for route, status in answers.items() if status != 403}

    routes = set(admin_routes(site))
    logins = {route for route in routes if "/logins/" in route[1]}
    assert allowed(Admin(site, "reports", "--read-only")) == {r for r in routes if r[0] == "GET"}
    assert allowed(Admin(site, "login", "--login")) == logins
    assert allowed(admin) == routes - logins


def test_a_revoked_token_fails_its_next_call_and_its_keys_go_on(site, admin):
    key = admin.post("/keys", **key_for())["agent_api_key"]
    assert site.records("admin-token", "list")[0]["last_used_at"]
    site.cli("admin-token", "revoke", "backend")
    reply = admin.call("GET", "/users")
    assert (reply.status_code, reply.headers["WWW-Authenticate"][:6]) == (401, "Bearer")
    assert site.resource.accepts(key)


def test_a_bad_filter_is_refused_and_never_lists_everyone(site, ada, admin):
    ada.create_key()
    for path in ("/connections", "/users", "/agents", "/events", "/writes"):
        for query, field in [
            ("user=", "user"),
            ("user=%20", "user"),
            ("user=ada", "user"),
            ("user=a%00@example.com", "user"),
            ("user=usr_1&user=usr_2", "user"),
            ("owner=ada@example.com", "owner"),
            ("limit=1001", "limit"),
            ("after=nonsense", "after"),
            ("after=99999999999999999999", "after"),
        ]:
            assert fault(admin.call("GET", f"{path}?{query}")) == (400, field), (path, query)
        assert admin.get(path, user="external:stranger")[path[1:]] == []


def test_a_call_that_takes_no_fields_refuses_any(site, ada, admin):
    key = ada.create_key()
    path = "/users/ada@example.com/revoke"
    assert fault(admin.call("POST", path, {"connection_id": "con_1"})) == (400, "connection_id")
    assert fault(admin.call("POST", path, agent_id="1042")) == (400, "agent_id")
    assert site.resource.accepts(key)
