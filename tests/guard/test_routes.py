"""Discovery, challenges, browsers and plain HTTP."""

import pytest

from tests.support.mcp import MODERN, result_of, verdict

CHATGPT = "https://chatgpt.com/oauth/client.json"
CODEX = "https://chatgpt.com/oauth/codex/client.json"


@pytest.mark.parametrize("method", ["POST", "GET", "DELETE"])
def test_a_request_with_no_credential_is_told_where_to_sign_in(shop, method):
    refused = shop.http.request(method, "/mcp")
    metadata = f"{shop.origin}/.well-known/oauth-protected-resource/mcp"
    assert refused.status_code == 401
    assert refused.headers["WWW-Authenticate"] == (
        f'Bearer resource_metadata="{metadata}", scope="mcp:read"'
    )


@pytest.mark.parametrize("suffix", ["", "/mcp"])
def test_the_metadata_names_the_resource_and_its_issuer(shop, authority, suffix):
    metadata = shop.http.get(f"/.well-known/oauth-protected-resource{suffix}").json()
    assert metadata["resource"] == f"{shop.origin}/mcp"
    assert metadata["authorization_servers"] == [authority.issuer]
    assert metadata["scopes_supported"] == ["mcp:read", "mcp:trade"]


def test_a_client_that_looks_for_the_issuer_on_the_mcp_origin_is_sent_to_it(shop, authority):
    path, origin = "/.well-known/oauth-authorization-server", {"Origin": "http://localhost:6274"}
    reply = shop.http.get(path, headers=origin, follow_redirects=True)
    assert reply.json()["issuer"] == authority.issuer
    assert reply.history[0].headers["Access-Control-Allow-Origin"] == "*"


def test_too_little_scope_is_a_403_that_names_both_scopes(shop):
    refused = shop.call(shop.connect("app", "mcp:read").token, "write")
    assert refused.status_code == 403
    assert 'error="insufficient_scope"' in refused.headers["WWW-Authenticate"]
    assert 'scope="mcp:read mcp:trade"' in refused.headers["WWW-Authenticate"]
    assert "resource_metadata=" in refused.headers["WWW-Authenticate"]


@pytest.mark.parametrize(
    ("client_id", "user_agent"), [(CHATGPT, "python-httpx"), (None, "openai-mcp/1.0.0")]
)
def test_chatgpt_is_challenged_inside_the_result(shop, client_id, user_agent):
    app = shop.connect("app", "mcp:read", client_id=client_id)
    headers = {"User-Agent": user_agent}
    result = result_of(shop.call(app.token, "write", headers=headers))
    [challenge] = result["_meta"]["mcp/www_authenticate"]
    assert result["isError"]
    assert challenge.startswith('Bearer error="insufficient_scope", error_description="')
    assert shop.ran(app) == []

    listed = result_of(shop.rpc(app.token, "tools/list", headers=headers))["tools"]
    tools = {tool["name"]: tool for tool in listed}
    schemes = [{"type": "oauth2", "scopes": ["mcp:read", "mcp:trade"]}]
    assert (
        tools["write"]["securitySchemes"] == tools["write"]["_meta"]["securitySchemes"] == schemes
    )
    assert tools["public"]["securitySchemes"] == [{"type": "noauth"}]


@pytest.mark.parametrize(
    ("client_id", "user_agent"),
    [
        (CODEX, "openai-mcp/1.0.0"),
        (None, "codex-mcp-client/0.161.0"),
        ("https://chatgpt.com.example/client.json", "node"),
        ("https://claude.ai/oauth/mcp-oauth-client-metadata", "Claude-User"),
    ],
)
def test_every_other_app_gets_the_real_403(shop, client_id, user_agent):
    token = shop.connect("app", "mcp:read", client_id=client_id).token
    headers = {"User-Agent": user_agent}
    assert shop.call(token, "write", headers=headers).status_code == 403
    assert "securitySchemes" not in shop.rpc(token, "tools/list", headers=headers).text


def test_a_browser_client_may_call_without_cookies_and_read_the_challenge(shop):
    origin = {"Origin": "http://localhost:6274"}
    asked = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, mcp-protocol-version, mcp-name",
    }
    preflight = shop.http.options("/mcp", headers=origin | asked)
    assert preflight.status_code == 200
    assert "authorization" in preflight.headers["Access-Control-Allow-Headers"]
    refused = shop.call(None, "read", headers=origin)
    assert "WWW-Authenticate" in refused.headers["Access-Control-Expose-Headers"]
    for response in preflight, refused:
        assert response.headers["Access-Control-Allow-Origin"] == "*"
        assert "Access-Control-Allow-Credentials" not in response.headers
    assert verdict(shop.call(shop.connect("app").token, "read", headers=origin)) == "ok"


def test_a_tunnels_host_and_an_added_slash_are_served(shop):
    token, headers = shop.connect("app").token, {"Host": "demo.tunnel.example"}
    assert verdict(shop.call(token, "read", route="/mcp/", headers=headers, version=MODERN)) == "ok"
    assert shop.origin in shop.call(None, "read", headers=headers).headers["WWW-Authenticate"]


def test_get_tools_lists_each_declared_tool_with_its_rule(shop):
    tools = {tool["name"]: tool for tool in shop.http.get("/tools").json()["tools"]}
    assert tools["pay"]["rule"] == {
        "kind": "write",
        "scope": "mcp:trade",
        "accepts": ["app", "key"],
    }
    assert "confirmationToken" in tools["pay"]["inputSchema"]["properties"]
    assert "undeclared" not in tools


def test_the_operators_own_routes_are_still_served(shop):
    assert shop.http.get("/health").text == "up"


@pytest.mark.parametrize("body", [b"", b" \r\n", b"{}", b"\xef\xbb\xbf{}\r\n"])
def test_a_plain_call_takes_a_body_as_curl_or_an_editor_sends_it(shop, body):
    assert verdict(shop.http.post("/tool/public", content=body)) == "ok"


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"\xff", b'{"a": NaN}', b"[" * 5000, b'{"a":' * 200 + b"1" + b"}" * 200]
)
def test_a_plain_call_with_a_bad_body_is_a_400(shop, body):
    assert shop.http.post("/tool/public", content=body).status_code == 400


@pytest.mark.parametrize("route", ["/mcp", "/tool"])
def test_a_body_over_4_mib_is_refused(shop, route):
    token, mib = shop.connect("key").token, "x" * 1024 * 1024
    assert verdict(shop.call(token, "public", {"a": mib * 3}, route=route)) == "ok"
    assert verdict(shop.call(token, "public", {"a": mib * 4}, route=route)) == 413


@pytest.mark.parametrize("path", ["/mcp/public", "/tool/public"])
@pytest.mark.parametrize("framed", [bytes, lambda body: iter([body])], ids=["sized", "chunked"])
def test_a_body_over_64_kib_needs_a_credential(shop, path, framed):
    body, headers = b"{%s}" % (b" " * 64 * 1024), {"Content-Type": "application/json"}
    assert shop.http.post(path, content=framed(body), headers=headers).status_code == 413


@pytest.mark.parametrize("path", ["/mcp/public", "/tools", "/health"])
def test_headers_over_64_kib_are_refused(shop, path):
    assert shop.http.get(path, headers={"X-Padding": "x" * 65 * 1024}).status_code == 431


@pytest.mark.parametrize("arguments", [{"unit": 1, "count": "many"}, ["x", 1], "x"])
def test_bad_arguments_are_an_error_result(shop, arguments):
    assert verdict(shop.call(shop.connect("key").token, "text", arguments)) == "INVALID_ARGUMENTS"
