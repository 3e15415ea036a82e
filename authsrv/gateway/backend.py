"""The upstream of one account. Its secrets are added on the way there, and masked on the way back.

So the policy, the operator's rules and the database never hold one.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from pydantic import SecretStr

from authsrv.gateway.accounts import Account, naming_the_caller, read_accounts
from authsrv.gateway.file import Constant, FromCode, GatewayFile
from authsrv.gateway.masking import HIDDEN, Mask, secrets_among
from authsrv.gateway.operator_code import OperatorCode
from authsrv.gateway.stdio.process import Program
from authsrv.gateway.stdio.upstream import StdioUpstream
from authsrv.gateway.tool_lists import ToolLists
from authsrv.gateway.upstream import HttpUpstream
from authsrv.guard.http.asgi import Exchange
from authsrv.guard.http.parser import HEADER_VALUE, routing_headers
from authsrv.guard.http.upstream import Delivery, UpstreamReply, failed
from authsrv.guard.policy.arguments import ArgumentRules, fitting
from authsrv.guard.policy.calls import TOOLS_CHANGED, Caller, current_caller
from authsrv.guard.policy.functions import named_parameters
from authsrv.guard.policy.refusals import CannotCheck, Refusal
from authsrv.guard.protocol.exact_json import Json, as_object

log = logging.getLogger(__name__)
T = TypeVar("T")

MOST_REMEMBERED = 1000  # past this many supplied values, all that a command prints is hidden


@dataclass(frozen=True)
class _Supplied:
    """What one caller's requests get, beside the headers that never change."""

    headers: dict[str, str]
    arguments: Json
    mask: Mask


class Backend:
    def __init__(self, file: GatewayFile, label: str, account: Account, code: OperatorCode) -> None:
        self._functions = {
            (table, name): code.function(given.code, table, name)
            for table in ("headers", "arguments")
            for name, given in _of_type(FromCode, getattr(account, table)).items()
        }
        self.account, self.lists = account, ToolLists(file.tools, shared=not self._functions)
        self.arguments = _argument_rules(file, account)
        self.file, self.code = file, code
        self._given: set[str] = set()  # what functions have supplied, which a command may print
        self.transport: HttpUpstream | StdioUpstream
        if account.upstream:
            self.transport = HttpUpstream(account.upstream, texts(account.headers), file.timeout)
            self.transport.on_unwatched = self.lists.expire_for_writes
        else:
            program = Program(file.command, texts(account.env), code.folder, self._for_the_log)
            self.transport = StdioUpstream(program, file.timeout, label)
        self.transport.on_change = self.lists.expire
        self.name, self.timeout = self.transport.name, self.transport.timeout
        self.sessionless = self.transport.sessionless
        self._fixed = _Supplied({}, _secrets(account.arguments), code.mask)
        # One request of a client's may take several of ours, and the functions are called once.
        self._supplied: WeakKeyDictionary[Exchange, _Supplied] = WeakKeyDictionary()

    async def send(self, delivery: Delivery) -> UpstreamReply:
        supplied = self._fixed
        if self._functions and delivery.caller.credential != "none":
            if delivery.origin not in self._supplied:
                self._supplied[delivery.origin] = await self._supply(delivery.caller)
            supplied = self._supplied[delivery.origin]
        delivery.headers |= supplied.headers
        delivery.parse = partial(self._parse, supplied.mask)
        method = delivery.message and delivery.message.get("method")
        if method == "tools/list":  # an app's calls must not go by an older list than it has seen
            self.lists.expire_for(delivery.caller)
        if supplied.arguments and method == "tools/call":
            self._fill_in(delivery, supplied.arguments)
        if delivery.caller.write_id and delivery.message:
            params = delivery.message["params"]
            if self.cannot_tell_whose(params["arguments"]):
                raise failed(self, f"would not know whose call of {params['name']} this is")
        return await self.transport.send(delivery)

    def cannot_tell_whose(self, arguments: Iterable[str]) -> bool:
        """Return whether a process that all callers share would learn nothing of this one."""
        is_shared = bool(self.file.command) and self.file.multi_tenant
        return is_shared and naming_the_caller(self.file).isdisjoint(arguments)

    def _parse(self, mask: Mask, data: bytes) -> Any:
        message = mask.parse(data)
        if as_object(message).get("method") == TOOLS_CHANGED:
            self.lists.expire()
        return message

    def _for_the_log(self, text: str) -> str:
        if len(self._given) > MOST_REMEMBERED:
            return HIDDEN
        return Mask([*self.code.mask.secrets, *self._given]).text(text)

    def _fill_in(self, delivery: Delivery, values: Json) -> None:
        assert delivery.message
        params = delivery.message["params"]
        spec = self.lists.known_tool(params["name"], delivery.caller)
        schema = spec.input_schema if spec else {}
        params = params | {"arguments": params["arguments"] | fitting(values, schema)}
        delivery.message = delivery.message | {"params": params}
        if "mcp-method" in delivery.headers:
            delivery.headers |= routing_headers("tools/call", params, schema)

    async def _supply(self, who: Caller) -> _Supplied:
        """Ask the operator's functions for this caller's values. None leaves a value out."""
        if who.credential == "app":  # MCP forbids passing an app's token on ("Token Passthrough")
            who = replace(who, token="")
        headers: dict[str, str] = {}
        arguments = dict(self._fixed.arguments)
        secrets, entered = list(self._fixed.mask.secrets), current_caller.set(who)
        try:
            for (table, name), function in self._functions.items():
                value = await (function(who) if named_parameters(function) else function())
                if value is None:
                    continue
                if not isinstance(value, str):
                    raise TypeError(f"The function for {name} must return a text, or None.")
                if table == "headers" and not HEADER_VALUE.fullmatch(value):
                    raise ValueError(f"The function for {name} must return one line of ASCII.")
                (headers if table == "headers" else arguments)[name] = value
                secrets.append(value)
                if not self.account.upstream and len(self._given) <= MOST_REMEMBERED:
                    self._given.add(value)
        except Refusal:
            raise
        except Exception:
            log.exception("A function that supplies a header or an argument failed.")
            raise CannotCheck from None
        finally:
            current_caller.reset(entered)
        return _Supplied(headers, arguments, Mask(secrets))


def backends_of(folder: Path, file: GatewayFile) -> tuple[dict[str, Backend], OperatorCode]:
    """Return the backends by agent id or `SHARED`, and the file's code. No server is started."""
    accounts = read_accounts(file)
    mask = Mask(secret for account in accounts.values() for secret in account.secrets)
    code = OperatorCode(folder, file, mask)
    return {name: Backend(file, name, one, code) for name, one in accounts.items()}, code


def texts(values: Mapping[str, object]) -> dict[str, str]:
    """Return the values that are the same for every caller."""
    return _of_type(str, values) | _secrets(values)


def _secrets(values: Mapping[str, object]) -> dict[str, str]:
    return {name: each.get_secret_value() for name, each in _of_type(SecretStr, values).items()}


def _argument_rules(file: GatewayFile, account: Account) -> ArgumentRules:
    def constant(value: object) -> Callable[[Caller], Any]:
        return lambda who: value

    fills = {name: constant(v.value) for name, v in _of_type(Constant, account.arguments).items()}
    fills |= {name: attrgetter(v) for name, v in _of_type(str, account.arguments).items()}
    shown = set(file.shown_arguments)
    return ArgumentRules(
        file.identity_arguments,
        hidden=account.arguments.keys(),
        fills=fills,
        secrets_among=lambda names: secrets_among(names) - shown,
    )


def _of_type(kind: type[T], values: Mapping[str, object]) -> dict[str, T]:
    return {name: value for name, value in values.items() if isinstance(value, kind)}
