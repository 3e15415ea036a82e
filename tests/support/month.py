"""A month in the life of one owner, made through HTTP. For pictures, and for looking at pages."""

from itertools import count
from random import Random
from types import SimpleNamespace

from tests.support.pages import pinned_app
from tests.support.writes import Trader

MAC = "Mozilla/5.0 (Macintosh; Intel Mac OS X 10_15_7) Chrome/140.0 Safari/537.36"
IPHONE = "Mozilla/5.0 (iPhone; CPU iPhone OS 18_0 like Mac OS X) Version/18.0 Safari/604.1"
PRICES = {"ETH": 2500, "BTC": 60000, "SOL": 140}


def sign_in_from(site, device, email="ada@example.com"):
    person = site.person()
    person.http.headers["User-Agent"] = device
    person.sign_in(email)
    return person


def order(usd, symbol="ETH", side="buy"):
    """The fields of a write that trades this many dollars."""
    quantity = f"{usd / PRICES[symbol]:.3g}"
    return {
        "amount": f"{usd:.2f}",
        "summary": f"{side.title()} {quantity} {symbol} at ${PRICES[symbol]:,}",
        "arguments": {"symbol": symbol, "side": side, "quantity": quantity},
    }


def live_a_month(site):
    """Return the owner, signed in afresh, with the chat app and the key that trade for her."""
    site.resource.declare_writes("place_order", "cancel_order")
    chat_app, dice = pinned_app(site), Random(7)
    ada = sign_in_from(site, MAC)
    bot = Trader.unattended(ada, "500", label="Nightly rebalance", write_limit="150")
    ada.create_key(label="Tax export", agent_id=bot.agent_id)
    ada.create_key(label="Dashboard", agent_name="Borealis", end_date="2027-01-15")
    keys = count()
    for day in range(31):
        site.clock.advance(days=1)
        site.resource.accepts(bot.token)
        for _ in range(dice.choice([0, 1, 2, 2, 3, 4]) if day < 30 else 2):
            wanted = order(
                dice.uniform(20, 125), dice.choice([*PRICES]), dice.choice(["buy", "sell"])
            )
            if (run := bot.ask(**wanted, idempotency_key=f"order-{next(keys)}"))["status"] == "run":
                bot.report(run, "succeeded")
            site.clock.advance(minutes=7)
    phone = sign_in_from(site, IPHONE)
    chat_app.connect(phone, agent_id=bot.agent_id)
    site.clock.advance(minutes=19)
    ada.sign_in()
    chat = Trader.with_app(ada, chat_app, agent_id=bot.agent_id, write_limit="250")
    return SimpleNamespace(owner=ada, app=chat_app, chat=chat, bot=bot)
