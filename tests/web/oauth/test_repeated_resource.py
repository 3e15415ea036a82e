"""RFC 8707 lets `resource` be repeated, and Codex sends the same one twice."""

from tests.support.actors import answer_in, words
from tests.support.marks import sqlite_only

pytestmark = sqlite_only


def test_a_repeated_resource_is_accepted_when_all_name_one_server(site, ada, app):
    url = site.resource.url
    for twice in ([url, url], [url + "/", "https://mcp.example.com", ""]):
        code = answer_in(ada.approve(app.authorize(ada, resource=twice)))["code"]
        tokens = app.redeem(code, resource=twice).json()
        tokens = app.refresh(tokens["refresh_token"], resource=twice).json()
        assert site.resource.accepts(tokens["access_token"])


def test_two_different_servers_are_refused_in_either_order(site, ada, app):
    token = app.connect(ada).refresh
    both = [site.resource.url, site.add_resource("https://other.example.com/mcp").url]
    for sent in (both, both[::-1]):
        assert "one server" in words(app.authorize(ada, resource=sent))
        assert app.refresh(token, resource=sent).json()["error"] == "invalid_target"
