"""Finds a call's payees, by the paths and templates that a tool's `payee` gives."""

import json
import re
from itertools import islice, product

from authsrv.guard.policy.refusals import Refusal
from authsrv.guard.protocol.exact_json import Json, as_object, fold
from authsrv.guard.protocol.write_fields import MAX_PAYEES

PATH = r"[\w.-]+"  # the name of an argument, or several with dots between
_FIELD = re.compile(rf"\{{({PATH})(\??)\}}")  # `{memo?}` may be left out
_ABSENT = "(none)"


def check_template(text: str) -> str:
    """Return a path or a template as a template, or raise `ValueError`."""
    template = f"{{{text}}}" if re.fullmatch(PATH, text) else text
    if not _FIELD.search(template) or re.search("[{}]", _FIELD.sub("", template)):
        raise ValueError('name an argument, such as "to", or several, as in "{to} on {network}"')
    if "}{" in template:
        raise ValueError("put a space or a colon between two arguments")
    return template


def paths_in(template: str) -> list[str]:
    return [path for path, _ in _FIELD.findall(template)]


def payees_in(arguments: Json, template: str) -> list[object]:
    """Return the payee of each item of a batch. `parse_payees` refuses any that is not text."""
    return [_fill(template, values) for values in _values(arguments, paths_in(template))]


def _values(value: object, paths: list[str], at: str = "") -> list[Json]:
    """Return what these paths lead to, once for each item of each list that they pass through.

    Paths through one list go through the same item, so a batch's address keeps its own network.
    """
    if isinstance(value, list):
        return [found for item in value or [None] for found in _values(item, paths, at)]
    names = {path.removeprefix(at).partition(".")[0] for path in paths if path.startswith(at)}
    fields = as_object(value)
    for name in names - fields.keys():
        # A server may yet find it, in JSON that was sent as text, or under another letter case.
        if value not in (None, fields) or fold(name) in map(fold, fields):
            message = f"Send {at}{name} under exactly that name, in a JSON object. Nothing ran."
            raise Refusal("INVALID_PAYEE", message)
    below = [_values(fields.get(name), paths, f"{at}{name}.") for name in sorted(names)]
    ways = islice(product(*below), MAX_PAYEES + 1)  # one too many, so the write is refused
    return [{at[:-1]: value} | {p: v for found in way for p, v in found.items()} for way in ways]


def _fill(template: str, values: Json) -> object:
    """Return one payee, or else the value that cannot be part of one."""
    if _FIELD.fullmatch(template):
        return values[paths_in(template)[0]]
    for path, optional in _FIELD.findall(template):
        value = values[path]
        is_usable = type(value) is int or (isinstance(value, str) and value.strip())  # a chain's id
        if not (is_usable or (optional and value in (None, ""))):
            return value
    return _FIELD.sub(lambda field: _written(values[field[1]], template[field.end() :]), template)


def _written(value: object, rest: str) -> str:
    """Quote a value that could be misread, so that `a:b` with `c` is not `a` with `b:c`."""
    if value is None:
        return _ABSENT
    text = str(value)
    runs_on = "{" in rest and rest[0] in text
    needs_quotes = runs_on or text[:1] in ("", '"', _ABSENT[0])
    return json.dumps(text, ensure_ascii=False) if needs_quotes else text
