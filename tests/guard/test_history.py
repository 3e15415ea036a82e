"""What the guard or the gateway refuses by itself is a row of the owner's activity."""

import pytest

from tests.support.activity import trades
from tests.support.site import eventually

DEPOSIT = {"action": "vault_deposit", "params": {"assets": "501000000"}}


@pytest.mark.parametrize(
    ("scope", "tool", "arguments", "reason"),
    [
        ("mcp:read", "pay", {"usd": "10"}, "This connection's access is “Read only”."),
        ("mcp:trade", "execute", DEPOSIT, "and this is $501.00."),
        ("mcp:trade", "pay", {"usd": "10", "agentId": "other"}, "It named another agent"),
        ("mcp:trade", "execute", {"action": "vault_deposit", "params": {}}, "left something out"),
    ],
)
def test_a_refusal_is_one_row_in_words_for_the_owner(shop, scope, tool, arguments, reason):
    app = shop.connect("app", scope)
    shop.call(app.token, tool, arguments)
    [row] = eventually(lambda: trades(shop.owner, connection=app.connection_id))
    assert row.state == "Refused"
    assert reason in row.steps
