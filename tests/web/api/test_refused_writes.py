"""A write that an MCP server refused by itself reaches the owner's history."""

from sqlalchemy import select

from authsrv.core.events import Event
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


def test_a_refused_action_has_the_same_name_whoever_refused_it(make_site):
    site = trading_site(make_site)
    key = Trader.unattended(site.sign_in("ada@example.com"), daily_limit="1")
    named = {"tool": "execute", "action": "swap"}
    assert key.ask("5", **named)["status"] == "refused"
    site.resource.api("/writes/refused", token=key.token, **named, code="CLOSED", message="No.")
    with site.node.session() as db:
        refusals = db.scalars(select(Event.detail).filter_by(kind="write.refused"))
        assert [detail["tool"] for detail in refusals] == ["swap", "swap"]
