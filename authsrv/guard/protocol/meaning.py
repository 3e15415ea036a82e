"""What a call's arguments mean under its tool's schema, however they are spelled.

A model that repeats an order may write 0.1 as "0.10", or spell out a default. It is one order.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from functools import cached_property

from authsrv.guard.protocol.exact_json import Json, Number, as_object

KeyPath = tuple[str | None, ...]  # the keys that lead to a value; None for one that is data

_MOST_ALTERNATIVES = 200  # a schema may refer to itself
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Text that all servers read as the same number. Python would also take `1_0`, which others cut.
NUMBER_AS_TEXT = re.compile(r"\s*[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")


def meaning_of(arguments: Json, schema: Json | None) -> str:
    """Return a digest that calls share if they mean the same. With no schema, text stays text."""
    shape = Shape(schema or {}, lenient=schema is not None)
    return hashlib.sha256(_canonical(arguments, shape).encode()).hexdigest()


def declared_keys(arguments: Json, schema: Json) -> list[KeyPath]:
    """Return the paths of the keys that the schema names. A path passes through lists."""
    return list(dict.fromkeys(_declared(arguments, Shape(schema), ())))


def _alternatives(parts: list[Json], root: Json) -> list[Json]:
    """Return these schemas, and those that they refer to or combine."""
    found = list(parts)
    for each in found:  # it grows as it is read
        if len(found) > _MOST_ALTERNATIVES:
            break
        if str(reference := each.get("$ref")).startswith("#"):
            target = root
            for step in str(reference).split("/")[1:]:
                target = as_object(target.get(step))
            found.append(target)
        for keyword in "allOf", "anyOf", "oneOf":
            if isinstance(combined := each.get(keyword), list):
                found += map(as_object, combined)
    return found


class Shape:
    """All that a schema says about one place in the arguments."""

    def __init__(
        self, root: Json, parts: list[Json] | None = None, *, lenient: bool = True
    ) -> None:
        """`parts` are the schemas of this place. By default, it is the whole of `root`."""
        self._parts, self._root, self.lenient = [root] if parts is None else parts, root, lenient
        self._schemas = _alternatives(self._parts, root)
        self._children: dict[str | int | None, Shape] = {}  # a batch's items share their shape

    @cached_property
    def types(self) -> set[str]:
        """The types that are named for this place. If there are none, any is allowed."""
        named = (each["type"] for each in self._schemas if "type" in each)
        return {str(one) for kind in named for one in (kind if isinstance(kind, list) else [kind])}

    @cached_property
    def properties(self) -> dict[str, list[Json]]:
        found: dict[str, list[Json]] = {}
        for each in self._schemas:
            for name, part in as_object(each.get("properties")).items():
                found.setdefault(name, []).append(as_object(part))
        return found

    @cached_property
    def default(self) -> str | None:
        """The canonical default, if all the alternatives that have this place agree on one."""
        defaults = [part.get("default") for part in self._parts]
        if any(each is None for each in defaults):  # null is never the same as absent
            return None
        agreed = {_canonical(each, self) for each in defaults}
        return agreed.pop() if len(agreed) == 1 else None

    def field(self, name: str) -> "Shape":
        if name in self.properties:
            return self._child(name, self.properties[name])
        others = [each.get("additionalProperties") for each in self._schemas]
        others += (p for s in self._schemas for p in as_object(s.get("patternProperties")).values())
        return self._child(None, [each for each in others if isinstance(each, dict)])

    def item(self, index: int) -> "Shape":
        fixed = [each[index] for each in self._tuples if index < len(each)]
        rest = [each["items"] for each in self._schemas if isinstance(each.get("items"), dict)]
        return self._child(index if fixed else -1, list(map(as_object, fixed)) or rest)

    def with_items(self) -> "Shape":
        """Return the shape of this place or, if it holds a list, of any item."""
        return Shape(self._root, self._parts + self.item(0)._parts, lenient=self.lenient)

    @property
    def takes_any_key(self) -> bool:
        if any(each.get("additionalProperties", False) is not False for each in self._schemas):
            return True
        names_none = not any("properties" in each for each in self._schemas)
        return names_none and ("object" in self.types or self.types <= {"array"})

    @cached_property
    def _tuples(self) -> list[list[object]]:
        given = (each.get("prefixItems", each.get("items")) for each in self._schemas)
        return [each for each in given if isinstance(each, list)]

    def _child(self, key: str | int | None, parts: list[Json]) -> "Shape":
        if key not in self._children:
            self._children[key] = Shape(self._root, parts, lenient=self.lenient)
        return self._children[key]


def _canonical(value: object, shape: Shape) -> str:
    """Write a value in the one spelling that stands for all its others."""
    if isinstance(value, dict):
        fields = []
        for name in sorted(value):
            field = shape.field(name)
            text = _canonical(value[name], field)
            if name not in shape.properties or text != field.default:
                fields.append(f"{json.dumps(name)}:{text}")
        return "{" + ",".join(fields) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_canonical(v, shape.item(i)) for i, v in enumerate(value)) + "]"
    takes_numbers = not shape.types or not shape.types.isdisjoint(("number", "integer"))
    takes_text = not shape.types or "string" in shape.types
    if isinstance(value, int | float | Number) and not isinstance(value, bool):
        return _by_value(str(value)) if takes_numbers else json.dumps(str(value))
    if isinstance(value, str) and shape.lenient:
        # Where text is allowed too, "007" may be an account, and another one than "7".
        if takes_numbers and (_JSON_NUMBER if takes_text else NUMBER_AS_TEXT).fullmatch(value):
            return _by_value(value)
        if value in ("true", "false") and "boolean" in shape.types and not takes_text:
            return value
    return json.dumps(value, default=str)


def _by_value(number: str) -> str:
    """Drop a number's trailing zeros. `Decimal.normalize` would also round it."""
    try:
        sign, digits, exponent = Decimal(number).as_tuple()
    except InvalidOperation:  # its exponent is enormous
        return number
    if not isinstance(exponent, int):  # NaN or infinity
        return number
    kept = "".join(map(str, digits)).rstrip("0")
    return f"{'-' * sign}{kept}e{exponent + len(digits) - len(kept)}" if kept else "0"


def _declared(value: object, shape: Shape, path: KeyPath) -> Iterator[KeyPath]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _declared(item, shape.item(index), path)
    for name, item in as_object(value).items():
        if name not in shape.properties:
            yield from _declared(item, shape.field(name), (*path, None))
        # Beside `limitPrice`, `limit_price` must stay as it is, or both would get one label.
        elif [_letters(other) for other in shape.properties].count(_letters(name)) == 1:
            yield (*path, name)
            yield from _declared(item, shape.field(name), (*path, name))


def _letters(name: str) -> str:
    return name.replace("_", "").lower()
