"""Solidity signatures with named inputs, and JSON values for those inputs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from eth_abi.abi import is_encodable, is_encodable_type
from eth_abi.exceptions import ParseError
from eth_abi.grammar import ABIType, TupleType, normalize, parse

_SIGNATURE = re.compile(
    r"(?:function )?(?P<name>[A-Za-z_$][\w$]*) ?(?P<inputs>\(.*\))(?P<modifiers>[ a-z]*)", re.ASCII
)
# eth_abi's grammar has types only, so the names are lifted out first.
_INPUT_NAME = re.compile(
    r"(?<=[\w\])]) (?:(?:memory|calldata|payable) )?([A-Za-z_$][\w$]*) ?(?=[,)])", re.ASCII
)


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: dict[str, str]  # type by path; the fields of a tuple are `order.receiver`
    payable: bool


@lru_cache(1024)  # each call of an action needs it
def parse_function(signature: str) -> Signature | None:
    """Parse a signature. Return None if it is malformed, or an input has no name of its own."""
    head = re.split(r"(?<=[ )])returns ?\(", " ".join(signature.split()))[0]
    if not (match := _SIGNATURE.fullmatch(head)):
        return None
    names = _INPUT_NAME.findall(match["inputs"])
    types = re.sub(r"\btuple(?= ?\()| ?([(),]) ?", r"\1", _INPUT_NAME.sub("", match["inputs"]))
    inputs = []
    try:
        if types != "()":
            root = parse(normalize(types))  # type: ignore[no-untyped-call]
            if root.is_array or not is_encodable_type(root.to_type_str()):
                return None
            inputs = list(_inputs(root, names))
    except (ParseError, ValueError, IndexError, RecursionError):
        return None
    if len(dict(inputs)) < len(inputs):
        return None
    return Signature(match["name"], dict(inputs), "payable" in match["modifiers"].split())


def _inputs(parent: ABIType, names: list[str]) -> Iterator[tuple[str, str]]:
    assert isinstance(parent, TupleType)
    for component in parent.components:
        fields = list(_inputs(component, names)) if isinstance(component, TupleType) else []
        name = names.pop(0)  # a tuple's name comes after those of its fields
        if fields and not component.is_array:
            yield from ((f"{name}.{path}", kind) for path, kind in fields)
        else:
            yield name, component.to_type_str()


def is_opaque(kind: str) -> bool:
    return kind in ("bytes", "string") or kind.endswith("]")


def is_address(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("0x[0-9a-fA-F]{40}", value))


def integer(value: Any) -> int | None:
    """Read a JSON integer or a string of digits. Unlike `int`, give None for `1_0` and `True`."""
    if isinstance(value, str) and re.fullmatch("-?[0-9]{1,78}", value):
        return int(value)
    return value if type(value) is int else None


def fits(kind: str, value: Any) -> bool:
    if kind == "address":
        return is_address(value)
    if kind.startswith(("uint", "int")):
        return is_encodable(kind, integer(value))
    if size := re.fullmatch("bytes([0-9]+)", kind):
        digits = 2 * int(size[1])
        return isinstance(value, str) and bool(re.fullmatch(f"0x[0-9a-fA-F]{{{digits}}}", value))
    return kind == "bool" and isinstance(value, bool)


def words(name: str) -> str:
    """Split a name into words: `sendTo`, `send_to` and `SEND-TO` all give `send to`."""
    return " ".join(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
