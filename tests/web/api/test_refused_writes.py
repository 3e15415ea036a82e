"""A write that an MCP server refused by itself reaches the owner's history."""

from tests.support.writes import Trader, trading_site


def test_only_the_tokens_own_resource_adds_a_refusal_and_its_text_stays_text(make_site):
    site = trading_site(make_site)
    ada = site.sign_in("ada@example.com")
    key, other = Trader.unattended(ada), site.add_resource("https://other.example.com/mcp")
    refused = {"token": key.token, "tool": "pay", "amount_usd": "12.5", "code": "CLOSED"}
    for resource, message in (site.resource, "<b>Closed</b> today."), (other, "From elsewhere."):
        assert resource.api("/writes/refused", **refused, message=message).status_code == 204

    connection_id = site.resource.introspect(key.token).json()["connection_id"]
    history = ada.get(f"/connections/{connection_id}").text
    assert all(text in history for text in ("&lt;b&gt;Closed&lt;/b&gt; today.", "$12.50"))
    assert "From elsewhere." not in history
