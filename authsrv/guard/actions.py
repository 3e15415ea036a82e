"""The rule of a tool that runs the actions of app manifests."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any

from authsrv.guard.callers import caller
from authsrv.guard.manifests import Action, Catalog, InvalidParams, UnknownAction
from authsrv.guard.refusals import Refusal
from authsrv.guard.rules import CAN_WRITE, Callback, Read, Write, call_operator, check_credential

Params = dict[str, Any]
# Given a write, its `spend_amount` in base units (None if unknown) and all its parameters.
Price = Callable[[Action, int | None, Params], Decimal | Awaitable[Decimal | None] | None]


def decider(catalog: Catalog, price: Price, write_scope: str) -> Callback[Read | Write]:
    async def decide(action: str, params: Params | None) -> Read | Write:
        params = params or {}
        try:
            found = catalog.action(action)
            if not found.read_only:  # before any work is done for a caller that cannot write
                check_credential(caller(), CAN_WRITE)
                caller().require(write_scope)
            await call_operator(found.validate, params)
        except UnknownAction as error:
            raise Refusal("UNKNOWN_ACTION", str(error)) from None
        except InvalidParams as error:
            raise Refusal("INVALID_ARGUMENTS", str(error)) from None
        if found.read_only:
            return Read()
        amount: Decimal | None = await call_operator(price, found, found.spend(params), params)
        _check_cap(found, amount)
        summary = f"{found.name}: {found.description}"
        return Write(summary, amount, action=found.name, exit=found.is_exit)

    return decide


def _check_cap(action: Action, amount: Decimal | None) -> None:
    if (cap := action.max_amount_usd) is None:
        return
    limit = f"{action.name} takes at most ${cap:,f} a call"
    # An exit with no price goes to the owner instead: a broken price feed must not trap a position.
    if amount is None and not action.is_exit:
        raise Refusal("POLICY_BLOCKED", f"{limit}, and this call could not be priced.")
    if amount is not None and amount > cap:
        raise Refusal("POLICY_BLOCKED", f"{limit}, and this is ${amount:,.2f}.")
