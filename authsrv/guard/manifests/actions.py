"""The rule of a tool that runs the actions of app manifests."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from decimal import Decimal

from authsrv.guard.manifests import Action, Catalog, InvalidParams, UnknownAction
from authsrv.guard.policy.functions import call_operator
from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.policy.rules import CAN_WRITE, Call, Decide, Read, Write, check_credential
from authsrv.guard.protocol.exact_json import Json
from authsrv.guard.protocol.write_fields import dollars

# Given a write, its `spend_amount` in base units (None if unknown) and all its parameters.
Price = Callable[[Action, int | None, Json], Decimal | Awaitable[Decimal | None] | None]
DescribeAction = Callable[[Action, Call, Json], Awaitable[Write]]


def priced_by(price: Price) -> DescribeAction:
    async def describe(action: Action, call: Call, schema: Json) -> Write:
        params = call.arguments.get("params") or {}
        amount = await call_operator(price, action, action.spend(params), params)
        return Write(action.summary, amount)

    return describe


def decider(catalog: Catalog, describe: DescribeAction, write_scope: str) -> Decide:
    async def decide(call: Call, schema: Json) -> Read | Write:
        try:
            found = catalog.action(call.arguments.get("action"))
            if not found.read_only:  # before any work is done for a caller that cannot write
                check_credential(call.caller, CAN_WRITE)
                call.caller.require(write_scope)
            await call_operator(found.validate, call.arguments.get("params") or {})
        except UnknownAction as error:
            raise Refusal("UNKNOWN_ACTION", str(error)) from None
        except InvalidParams as error:
            raise Refusal("INVALID_ARGUMENTS", str(error)) from None
        if found.read_only:
            return Read()
        write = await describe(found, call, schema)
        _check_cap(found, None if write.amount_usd is None else Decimal(write.amount_usd))
        return replace(write, action=found.name, exit=found.is_exit)

    return decide


def _check_cap(action: Action, amount: Decimal | None) -> None:
    if (cap := action.max_amount_usd) is None:
        return
    limit = f"{action.name} takes at most {dollars(cap)} a call"
    # An exit with no price goes to the owner instead: a broken price feed must not trap a position.
    if amount is None and not action.is_exit:
        raise Refusal("POLICY_BLOCKED", f"{limit}, and this call could not be priced.")
    if amount is not None and amount > cap:
        raise Refusal("POLICY_BLOCKED", f"{limit}, and this is {dollars(amount)}.")
