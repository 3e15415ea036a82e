"""Calling the operator's functions, and `read`, by which they call a tool. Both hosts use this."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeVar

import anyio.to_thread

from authsrv.guard.policy.arguments import takes
from authsrv.guard.policy.calls import Caller, current_caller
from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.policy.rules import Call, Callback, Decide, Read, Write
from authsrv.guard.protocol.exact_json import Json, Number, as_object, mapped, parse

T = TypeVar("T")
CallTool = Callable[[str, Json], Awaitable[Json]]


@dataclass
class _Reader:
    """Makes one call's reads in turn, on the event loop that serves that call."""

    call_tool: CallTool
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    closed: bool = False

    async def call(self, tool: str, arguments: Json) -> Json:
        async with self.turn:
            if self.closed:
                raise RuntimeError("read() came after its call was over.")
            return await self.call_tool(tool, arguments)


_reader: ContextVar[_Reader] = ContextVar("reader")


async def read(tool: str, /, **arguments: Any) -> Any:
    """Call a tool whose rule is `read`, as the same agent, and return its content.

    If the tool reports an error, the call that is being judged is refused.
    """
    if (reader := _reader.get(None)) is None:
        raise RuntimeError("read() works only inside a rule, a check or an outcome function.")
    # The gateway runs the operator's functions on other threads.
    reading = asyncio.run_coroutine_threadsafe(reader.call(tool, _as_json(arguments)), reader.loop)
    result = await asyncio.wrap_future(reading)
    if result.get("isError"):
        raise cannot_price(text_of(result))
    return content_of(result)


def cannot_price(reason: str) -> Refusal:
    return Refusal("QUOTE_FAILED", f"This call could not be priced, so nothing ran. {reason[:500]}")


def content_of(result: Json) -> Any:
    """Return a tool's structured content, or else its text, parsed if it is JSON."""
    if (structured := result.get("structuredContent")) is not None:
        return with_decimals(structured)
    try:
        return with_decimals(parse((text := text_of(result)).encode(errors="replace")))
    except ValueError:
        return text


def with_decimals(value: Any) -> Any:
    """Return a copy of a JSON value in which each number with a fraction is a `Decimal`."""
    return mapped(value, lambda one: Decimal(str(one)) if isinstance(one, Number | float) else one)


@contextmanager
def running_for(who: Caller, call_tool: CallTool) -> Iterator[None]:
    """Make `caller()` and `read()` work for the functions that are called in this block."""
    reader = _Reader(call_tool)
    entered = current_caller.set(who), _reader.set(reader)
    try:
        yield
    finally:
        reader.closed = True
        current_caller.reset(entered[0])
        _reader.reset(entered[1])


async def call_operator(function: Callback[T], /, *args: Any, **kwargs: Any) -> T:
    """Call the operator's function. A plain one gets a thread, as the SDK gives a plain tool."""
    call = functools.partial(function, *args, **kwargs)
    result = call() if inspect.iscoroutinefunction(call) else await anyio.to_thread.run_sync(call)
    return await result if inspect.isawaitable(result) else result


def deciding(function: Callback[Read | Write]) -> Decide:
    """Return a rule's `decide`, which gives `function` the tool's arguments that it names."""
    named, takes_any = named_parameters(function), parameters_of(function) is None
    absent = {name: None for name, each in named.items() if each.default is each.empty}

    async def decide(call: Call, schema: Json) -> Read | Write:
        # If the server has renamed an argument, the function would price the call without it.
        for name in named.keys() - call.arguments.keys():
            if not takes(schema, name):
                raise TypeError(f"The function takes {name}, which is no argument of the tool.")
        given = {name: v for name, v in call.arguments.items() if takes_any or name in named}
        return await call_operator(function, **absent | given)

    return decide


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {
        name: each
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def parameters_of(function: Callable[..., Any]) -> frozenset[str] | None:
    """Return the names that a function takes, or None if it takes any."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return None
    return frozenset(parameters)


def text_of(result: Json) -> str:
    blocks = result["content"] if isinstance(result.get("content"), list) else []
    return "\n".join(str(each["text"]) for each in blocks if "text" in as_object(each))


def _as_json(value: Any) -> Any:
    """Write each `Decimal` as a number. The encoder would make it a string."""
    return mapped(value, lambda one: parse(str(one).encode()) if isinstance(one, Decimal) else one)
