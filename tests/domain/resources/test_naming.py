"""Which resource and which scope a request means."""

import pytest

from authsrv.domain.resources.models import DEFAULT_SCOPES, Resource
from authsrv.domain.resources.resources import InvalidTarget, resolve_resource, resource_to_describe

URLS = [
    "https://a.example/mcp",
    "https://b.example/mcp",
    "https://b.example/v2",
    "https://c.example",
    "https://c.example/mcp",
    "http://127.0.0.1:9000/local",
]
RESOURCES = [Resource(url=url) for url in URLS]


@pytest.mark.parametrize(
    ("requested", "meant"),
    [
        *((url, url) for url in URLS),
        ("https://a.example/mcp/", "https://a.example/mcp"),
        ("https://a.example/mcp?tools=a|b", "https://a.example/mcp"),
        (" HTTPS://A.example:443/mcp ", "https://a.example/mcp"),
        ("https://a.example", "https://a.example/mcp"),
        ("https://a.example/", "https://a.example/mcp"),
        ("https://c.example/", "https://c.example"),
    ],
)
def test_each_spelling_names_its_resource(requested, meant):
    assert resolve_resource(RESOURCES, requested).url == meant


@pytest.mark.parametrize(
    "requested",
    [
        *(None, "", "https://b.example", "mcp", "urn:a", "https://[", "http://a.example/mcp"),
        *("https://a.example/mcp/x", "https://a.example/m", "https://a.example/MCP"),
        *("https://a.example:8443/mcp", "https://a.example/mcp#x", "https://x@a.example/mcp"),
        *("https://a.example.evil.example/mcp", "http://127.0.0.1:9001/local"),
    ],
)
def test_what_names_no_resource_or_two_is_an_invalid_target(requested):
    with pytest.raises(InvalidTarget):
        resolve_resource(RESOURCES, requested)


@pytest.mark.parametrize(
    ("host", "path", "meant"),
    [
        ("a.example", "", "https://a.example/mcp"),
        ("B.example:443", "mcp", "https://b.example/mcp"),
        ("b.example", "", None),
        ("c.example", "", "https://c.example"),
        ("auth.example", "v2", "https://b.example/v2"),
        ("auth.example", "mcp", None),
        ("auth.example", "", None),
        ("a.example", "nothing", None),
    ],
)
def test_host_and_path_single_out_a_resources_metadata(host, path, meant):
    found = resource_to_describe(RESOURCES, host, path)
    assert (found and found[1]) == meant


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        *((asked, "mcp:read") for asked in ("", "openid offline_access", "mcp:trader", "setup")),
        *((f"mcp:trade{between}mcp:read", "mcp:trade") for between in (" ", "  ", ",", "+")),
    ],
)
def test_unknown_scopes_are_dropped(asked, meant):
    assert DEFAULT_SCOPES.highest_in(asked).name == meant
