"""A seeded property: a good request to any route, with any part spoilt, never gets a 5xx."""

import json
import random
import re
from collections import Counter as Tally
from urllib.parse import quote, urlencode

import pytest
from sqlalchemy import delete

from authsrv.core.outbound import fetch
from authsrv.core.rate_limits import Counter
from authsrv.guard.http.shares import Shares
from authsrv.web.api.endpoint import ENDPOINTS
from tests.support.actors import CALLBACK
from tests.support.marks import slow, sqlite_only
from tests.support.operations import METRICS_TOKEN
from tests.support.programs import free_port

pytestmark = slow

ROUNDS = {"postgresql": 8, "sqlite": 4}  # PostgreSQL refuses many more values
TEXTS = [
    *("", " ", "\0", "a\0b", "\r\nX: y", "\ud800", "\u202e💸", "é" * 3000, "%", "{{7}}<b>'\""),
    *("-1", "0", "²", "٣", "1e999", "NaN", "9" * 30, "9" * 5000, "0x", "9999-12-31", "0001-01-01"),
    *("http://[", "https://a.example.com:99999/x", "https://a.example.com/\0", "//", "a.b.c"),
    *("a@b", "\0@example.com", "wallet:0x", "eip155:1:", "e30.e30.e30"),
]
VALUES = [None, True, -1, 2**63, 10**400, 1e308, [], {}, [None], ["\0"], {"\0": "\0"}, [[["a"]]]]
BODIES = [b"", b"\xff\xfe", b"null", b"[]", b"{", b"[" * 30000, b'{"a":' * 9000, b"&=" * 9000]
HEADERS = [
    *("Authorization", "Cookie", "Content-Type", "Host", "Referer", "Origin", "Accept", "Range"),
    *("X-Forwarded-For", "X-Forwarded-Host", "X-CSRFToken", "User-Agent", "If-Modified-Since"),
]
HEADER_VALUES = [
    *("", "\xff", "[", "a:b:c", "x" * 5000, "Basic", "Basic /w==", "Basic ADoA", "Bearer a=b"),
    *("multipart/form-data", "multipart/form-data; boundary=x", "application/json; charset=x"),
]
CONSENT = "agent_id agent_name scope confirm write_limit daily_limit end_date allow tools"
CLIENT = "client_id client_secret client_assertion client_assertion_type"
FIELDS = {
    "/authorize/": f"decision replace {CONSENT}",
    "/authorize": "response_type client_id redirect_uri state code_challenge"
    " code_challenge_method resource scope",
    "/token": f"grant_type code code_verifier redirect_uri refresh_token scope resource {CLIENT}",
    "/revoke": f"token {CLIENT}",
    "/introspect": "token",
    "/register": "client_name redirect_uris token_endpoint_auth_method grant_types jwks scope",
    "/login/wallet": "address chain_id challenge_id signature",
    "/login/google": "state code error",
    "/login": "email code next",
    "/account": "identity",
    "/agents": "agent_id name agent_name registry_id page",
    "/approvals": "decision page",
    "/connections": f"page {CONSENT}",
    "/keys": f"label resource {CONSENT}",
}


class World:
    """A signed-in person and live records, so that spoilt requests get past the door."""

    def __init__(self, site, number):
        self.site, self.person = site, site.sign_in(f"u{number}@example.com")
        self.app = app = site.register()
        self.connected = connected = app.connect(self.person, scope="mcp:trade")
        self.bootstrap = self.person.create_bootstrap_token(connected.agent_id)
        self.good = {
            **app.request(),
            **dict.fromkeys(("name", "agent_name", "label", "client_name", "summary"), "Atlas"),
            "connection_id": connected.id,
            "agent_id": connected.agent_id,
            "write_id": site.resource.write(connected.access).json()["write_id"],
            "token": connected.access,
            "grant_type": "refresh_token",
            "refresh_token": connected.refresh,
            "redirect_uris": [CALLBACK],
            "email": "other@example.com",
            "identity": f"email:{self.person.email}",
            "code": "12345678",
            "challenge_id": "unknown",
            "address": "0x" + "12" * 20,
            "signature": "0x" + "34" * 65,
            "chain_id": 1,
            "decision": "allow",
            "scope": "mcp:trade",
            "tool": "place_order",
            "tools": ["place_order"],
            "arguments": {"symbol": "ETH"},
            "amount_usd": "10",
            "outcome": "failed",
            "filename": "style.css",
        }

    def authorize(self):
        begun = self.person.http.get("/authorize", params=self.app.request())
        self.good["authorization_id"] = begun.headers["Location"].rpartition("/")[2]

    def is_whole(self):
        alive = self.site.resource.accepts(self.connected.access)
        return alive and self.site.resource.accepts(self.bootstrap)


def spoil(chance, world, rule, method):
    declared = {(f"/api/v1{one.path}", one.method): one for one in ENDPOINTS}.get(
        (rule.rule, method)
    )
    if declared:
        names = [*declared.body.model_fields] if declared.body else []
    else:
        names = next((v for k, v in FIELDS.items() if rule.rule.startswith(k)), "next").split()
    as_json = declared or rule.rule.startswith(("/register", "/login/wallet"))
    fields = {name: world.good[name] for name in names if name in world.good}
    places = {name: world.good.get(name, "unknown") for name in rule.arguments}
    query = {"resource": world.site.resource.client_id} if rule.rule.startswith("/keys") else {}
    headers = {
        "X-CSRFToken": world.person.csrf(),
        "Content-Type": "application/json" if as_json else "application/x-www-form-urlencoded",
    }
    body = None

    part = chance.choice(["header", "body", "query", *["path"] * 2 * len(places), *["field"] * 6])
    if part == "field" and names:
        fields[chance.choice(names)] = chance.choice(
            TEXTS + (VALUES * 2 if as_json else [["", ""]])
        )
    elif part == "path":
        places[chance.choice(sorted(places))] = chance.choice(TEXTS)
    elif part == "query":
        query[chance.choice(["next", "page", "link", "resource", *names])] = chance.choice(TEXTS)
    elif part == "body":
        body = chance.choice(BODIES)
    else:
        headers[chance.choice(HEADERS)] = chance.choice(HEADER_VALUES)

    if method == "GET":
        query = fields | query
    elif body is None:
        body = json.dumps(fields) if as_json else urlencode(fields, True, errors="surrogatepass")
    auth = None
    if "Authorization" not in headers and rule.rule.startswith("/api/v1/keys"):
        headers["Authorization"] = f"Bearer {world.bootstrap}"
    elif "Authorization" not in headers and (declared or rule.rule == "/introspect"):
        auth = world.site.resource.auth
    path = re.sub(
        r"<(?:\w+:)?(\w+)>", lambda m: quote(places[m[1]], "", errors="surrogatepass"), rule.rule
    )
    return {
        "url": f"{path}?{urlencode(query, True, errors='surrogatepass')}",
        "headers": {name: value.encode("latin-1") for name, value in headers.items()},
        "content": body,
        "auth": auth,
    }


@pytest.fixture
def site(make_site, monkeypatch):
    monkeypatch.setattr(fetch, "ask_stranger", lambda url: fetch.HttpReply(404, {}, b""))
    monkeypatch.setattr(Shares, "has_rivals", lambda *_: False)  # so no request waits its turn
    site = make_site(
        listen=True,
        trusted_proxies="127.0.0.1",
        metrics_token=METRICS_TOKEN,
        google_issuer=f"http://127.0.0.1:{free_port()}",
        google_client_id="id",
        google_client_secret="secret",
    )
    site.resource.declare_writes()
    site.cli("resource", "onboarding", site.resource.url)
    return site


def test_no_spoilt_request_gets_a_server_error(site):
    world, faults, statuses, rounds = None, [], Tally(), ROUNDS[site.node.engine.name]
    for number, rule in enumerate(sorted(site.flask.url_map.iter_rules(), key=str)):
        [method] = rule.methods - {"HEAD", "OPTIONS"}
        chance = random.Random(f"{method} {rule}")
        with site.node.session.begin() as db:
            db.execute(delete(Counter))
        for _ in range(rounds if method != "GET" else rounds // 2):
            world = world or World(site, f"{number}-{statuses.total()}")
            if "authorization_id" in rule.arguments:  # each can be decided once
                world.authorize()
            request = spoil(chance, world, rule, method)
            reply = world.person.http.request(method, **request)
            statuses[reply.status_code] += 1
            if reply.status_code >= 500:
                faults.append(f"{reply.status_code} {method} {request!r:.600}")
        signed_in = world.person.http.get("/account").status_code == 200
        world = world if signed_in and world.is_whole() else None
    assert not faults, "\n".join(faults)
    fewest = min(statuses[status] for status in (200, 303, 400))
    assert fewest > 2.5 * rounds, "too few got past the door"


@sqlite_only
def test_oversized_and_deeply_nested_json_is_refused(site):
    nested = "[" * 15000 + "]" * 15000
    for path, field in (("/register", "jwks"), ("/api/v1/writes", "arguments")):
        for body, status in ((f'{{"{field}": {{"a": {nested}}}}}', 400), (" " * 70000, 413)):
            options = {"auth": site.resource.auth, "content_type": "application/json"}
            assert site.flask.test_client().post(path, data=body, **options).status_code == status
