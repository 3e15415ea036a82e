"""Discovery, and CORS for apps that run in a browser."""

from authlib.oauth2 import rfc8414, rfc9207, rfc9728

from tests.support.marks import sqlite_only

SERVER = "/.well-known/oauth-authorization-server"
RESOURCE = "/.well-known/oauth-protected-resource"
ORIGIN = {"Origin": "http://localhost:6274"}

pytestmark = sqlite_only


def test_server_metadata_is_valid_and_has_what_apps_look_for(make_site):
    site = make_site(issuer="https://auth.example.com/")
    spoofed = {"Host": "evil.example", "X-Forwarded-Host": "evil.example"}
    reply = site.http.get(SERVER, headers=spoofed)
    metadata = reply.json()
    rfc8414.AuthorizationServerMetadata(metadata).validate([rfc9207.AuthorizationServerMetadata])
    assert metadata["issuer"] == "https://auth.example.com"
    assert "evil" not in reply.text
    assert metadata["code_challenge_methods_supported"] == ["S256"]
    assert metadata["scopes_supported"] == ["mcp:read", "mcp:trade"]
    assert metadata["client_id_metadata_document_supported"] is True
    assert metadata["authorization_response_iss_parameter_supported"] is True
    assert "none" in metadata["token_endpoint_auth_methods_supported"]
    for name in ("token", "registration", "introspection", "revocation"):
        assert site.http.post(metadata[f"{name}_endpoint"]).status_code in (400, 401)


def test_resource_metadata_is_valid_in_the_path_form_and_the_root_form(make_site):
    site = make_site(issuer="https://auth.example.com")
    for path in ("", "/", "/mcp", "/mcp/"):
        metadata = site.http.get(RESOURCE + path).json()
        rfc9728.ProtectedResourceMetadata(metadata).validate()
        assert metadata["resource"] == site.resource.url
        assert metadata["authorization_servers"] == [site.issuer]
    assert site.http.get(f"{RESOURCE}/other").status_code == 404


def test_with_several_servers_the_host_singles_one_out(site):
    other = site.add_resource("https://other.example/mcp")
    for path in ("", "/mcp"):
        assert site.http.get(RESOURCE + path).status_code == 404
        reply = site.http.get(RESOURCE + path, headers={"Host": "other.example"})
        assert reply.json()["resource"] == other.url


def test_browser_apps_may_call_the_oauth_endpoints_without_credentials(site):
    endpoints = [("GET", path) for path in (SERVER, RESOURCE, f"{RESOURCE}/mcp", f"{SERVER}/mcp")]
    endpoints += [("POST", path) for path in ("/register", "/token", "/revoke")]
    for method, path in endpoints:
        reply = site.http.request(method, path, headers=ORIGIN)  # errors must be readable too
        assert reply.headers["Access-Control-Allow-Origin"] == "*", path
        assert not {"access-control-allow-credentials", "set-cookie"} & set(reply.headers)

        asked = {
            "Access-Control-Request-Method": method,
            "Access-Control-Request-Headers": "authorization,content-type,mcp-protocol-version",
        }
        preflight = site.http.options(path, headers=ORIGIN | asked)
        assert "mcp-protocol-version" in preflight.headers["Access-Control-Allow-Headers"]
        assert preflight.is_success or reply.status_code == 404


def test_pages_and_introspection_are_closed_to_other_origins(site):
    for path in ("/authorize", "/login", "/connections", "/connections/revoke", "/introspect"):
        for method in ("GET", "POST", "OPTIONS"):
            reply = site.http.request(method, path, headers=ORIGIN)
            assert "Access-Control-Allow-Origin" not in reply.headers, path
