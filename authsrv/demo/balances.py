"""Paper balances for each agent. They live in memory, so a restart hands out new ones."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from authsrv.guard import NotRun

PRICES = {"ETH": Decimal(2500), "BTC": Decimal(60000)}


def _opening_balances() -> dict[str, Decimal]:
    return {"USD": Decimal(100_000), "ETH": Decimal(10), "BTC": Decimal(1), "vault": Decimal(0)}


@dataclass
class Account:
    balances: dict[str, Decimal] = field(default_factory=_opening_balances)
    writes: int = 0

    def exchange(self, paid: Decimal, source: str, received: Decimal, target: str) -> None:
        if self.balances[source] < paid:
            raise NotRun(
                "INSUFFICIENT_BALANCE",
                f"The {source} balance is {plain(self.balances[source])}, "
                f"and this needs {plain(paid)}.",
            )
        self.balances[source] -= paid
        self.balances[target] += received
        self.writes += 1

    def statement(self) -> dict[str, Any]:
        return {
            "cash_usd": f"{self.balances['USD']:.2f}",
            "vault_usd": f"{self.balances['vault']:.2f}",
            "holdings": {symbol: plain(self.balances[symbol]) for symbol in PRICES},
            "writes": self.writes,
        }


def plain(number: Decimal) -> str:
    return f"{number.normalize():f}"
