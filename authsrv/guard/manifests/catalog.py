"""Load manifests, run every rule on them, and offer the actions of those that pass."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from os import PathLike
from os.path import realpath
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from authsrv.guard.manifests import abi, read_rules, schemas, write_rules
from authsrv.guard.manifests.findings import (
    Fault,
    Faults,
    Finding,
    InvalidParams,
    Place,
    UnknownAction,
    quote,
    spell,
    within,
)
from authsrv.guard.manifests.model import Contracts, Entry, Identifier, UpstreamBlock
from authsrv.guard.protocol.pinned import read_pinned

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64

_adapter = cache(TypeAdapter[Any])
_TOO_DEEP = f"Values are nested more than {MAX_DEPTH} deep.", "Flatten them."


@dataclass(frozen=True)
class Action:
    app_id: str
    name: str
    description: str
    read_only: bool
    max_amount_usd: Decimal | None
    is_exit: bool  # it closes a position that another write opens, and opens none
    input_schema: dict[str, Any] = field(repr=False)
    declaration: dict[str, Any] = field(repr=False)  # as written, for the code that runs it
    _entry: Entry = field(repr=False)

    @property
    def summary(self) -> str:
        return f"{self.name}: {self.description}"

    def validate(self, params: Any) -> None:
        """Raise `InvalidParams` for bad parameters. This can take a second, so use a thread."""
        schemas.check_params(self.input_schema, params)
        _check_bindings(self._entry, params)

    def spend(self, params: Mapping[str, Any]) -> int | None:
        """Return what valid parameters spend, in the token's base units, or None if unknown."""
        write = self._entry.write
        if not (write and (function := abi.parse_function(write.call.function))):
            return None
        name = write_rules.spend_param(write, function)
        return None if name is None else int(params[name])


@dataclass(frozen=True)
class Catalog:
    actions: Mapping[str, Action]
    findings: tuple[Finding, ...]

    @classmethod
    def load(cls, files: Iterable[str | PathLike[str]]) -> Self:
        """Load the files. A bad or missing one raises nothing: it gives findings and no action."""
        manifests = [_Manifest(Path(file)) for file in {realpath(f): f for f in files}.values()]
        _mark_clashes(manifests)
        return cls(
            {a.name: a for m in manifests if not m.faults for a in m.actions()},
            tuple(
                Finding(str(manifest.file), spell(place), rule, message, fix)
                for manifest in manifests
                for place, rule, message, fix in manifest.faults
            ),
        )

    @property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name, action in self.actions.items() if not action.read_only)

    def action(self, name: Any) -> Action:
        if not isinstance(name, str) or name not in self.actions:
            raise UnknownAction(f"There is no action {quote(name)}.")
        return self.actions[name]


class _Manifest:
    """One file. Each part is parsed by itself, so that all of their faults are reported."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.names: dict[int, str] = {}
        self.entries: dict[int, Entry] = {}
        self.data, self.faults = _read_json(file)
        if self.faults or self._parse(dict[str, Any], self.data, ()) is None:
            return
        if type(version := self.data.get("schemaVersion")) is not int or version != 1:
            message = f"The schema version is {quote(version)}; only 1 is known."
            self.faults.append(Fault(("schemaVersion",), "version", message, "Set it to 1."))
        self.app_id = self._field(Identifier, "appId")
        self.upstream = self._field(UpstreamBlock, "upstream")
        self.contracts = self._field(Contracts, "contracts") if "contracts" in self.data else {}
        for i, item in enumerate(self._field(list[Any], "actions") or ()):
            if isinstance(item, dict) and isinstance(item.get("action"), str):
                self.names[i] = item["action"]
            if entry := self._parse(Entry, item, ("actions", i)):
                self.entries[i] = entry
        self.faults.extend(self._rule_faults())

    def actions(self) -> Iterable[Action]:
        declared = [entry.write for entry in self.entries.values() if entry.write]
        exits = {write.exit for write in declared if write.opens_position}
        for i, entry in self.entries.items():
            write = entry.write
            yield Action(
                app_id=self.app_id,
                name=entry.action,
                description=entry.description,
                read_only=entry.read_only,
                max_amount_usd=write.max_amount_usd if write else None,
                is_exit=entry.action in exits and not (write and write.opens_position),
                input_schema=entry.input_schema,
                declaration=self.data["actions"][i],
                _entry=entry,
            )

    def _field(self, kind: Any, key: str) -> Any:
        if key in self.data:
            return self._parse(kind, self.data[key], (key,))
        self.faults.append(Fault((key,), "field", "Field required.", "Add it."))
        return None

    def _parse(self, kind: Any, value: Any, place: Place) -> Any:
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as failure:
            for error in failure.errors():
                is_object = error["type"] in ("model_type", "dict_type")
                message = "Input should be an object." if is_object else f"{error['msg']}."
                fix = "Add it." if error["type"] == "missing" else "Change its value."
                self.faults.append(Fault(place + error["loc"], "field", message, fix))
            return None

    def _rule_faults(self) -> Faults:
        if self.upstream:
            yield from within(("upstream",), read_rules.upstream_faults(self.upstream))
        for chain, aliases in (self.contracts or {}).items():
            for alias, address in aliases.items():
                if not abi.is_address(address):
                    message = f"{quote(address)} is not an address."
                    fix = "Write 0x and 40 hex digits."
                    yield Fault(("contracts", chain, alias), "address", message, fix)
        declared = {entry.action: entry.write for entry in self.entries.values() if entry.write}
        unread = {name for i, name in self.names.items() if i not in self.entries}
        for i, entry in self.entries.items():
            yield from within(("actions", i), self._entry_faults(entry))
            if entry.write:
                faults = write_rules.exit_faults(entry.write, declared, unread)
                yield from within(("actions", i, "write"), faults)

    def _entry_faults(self, entry: Entry) -> Faults:
        transport = self.upstream.transport if self.upstream else None
        if entry.read_only and entry.write:
            message = "The action is readOnly, yet it has a write block."
            yield Fault(("readOnly",), "read-only", message, "Set it to false, or remove write.")
        elif entry.read_only:
            yield from read_rules.read_faults(entry, transport)
        else:
            yield from write_rules.write_faults(entry, self.app_id, transport)
            if not entry.write:
                message = "The action is not readOnly, yet it has no write block."
                yield Fault(("write",), "read-only", message, "Add one, or set readOnly to true.")
        call = (
            list(write_rules.call_faults(entry, entry.write, self.contracts)) if entry.write else []
        )
        yield from within(("write",), call)
        if schema := list(schemas.schema_faults(entry.input_schema)):
            yield from within(("inputSchema",), schema)
        elif entry.fixture_params is not None:
            try:
                schemas.check_params(entry.input_schema, entry.fixture_params)
                if not call:
                    _check_bindings(entry, entry.fixture_params)
            except InvalidParams as error:
                yield Fault(("fixtureParams",), "fixture", str(error), "Give values that pass.")


def _mark_clashes(manifests: list[_Manifest]) -> None:
    """Fault every action that shares a name, so that the order of the files decides nothing."""
    claims = defaultdict(list)
    for manifest in manifests:
        for i, name in manifest.names.items():
            claims[name.casefold()].append((manifest, i))
    for claimants in claims.values():
        for n, (manifest, i) in enumerate(claimants if len(claimants) > 1 else ()):
            other, j = claimants[n - 1]
            message = f"{quote(manifest.names[i])} also names actions[{j}] of {other.file}."
            manifest.faults.append(Fault(("actions", i, "action"), "clash", message, "Rename one."))


def _check_bindings(entry: Entry, params: dict[str, Any]) -> None:
    """Check each value against the path segment or contract input that it fills."""
    for name in read_rules.path_params(entry):
        if name in params and (params[name] == "" or read_rules.leaves_base(str(params[name]))):
            raise InvalidParams(f"{spell((name,), 'params')} must not be empty or a dot segment.")
    if entry.write and (function := abi.parse_function(entry.write.call.function)):
        for slot in write_rules.slots(entry.write, function):
            if slot.param is not None and not slot.takes(params.get(slot.param)):
                raise InvalidParams(f"{spell((slot.param,), 'params')} must be {slot.expected}.")


class _Pairs(list[tuple[str, Any]]):
    """An object as written, repeated keys included."""


def _read_json(file: Path) -> tuple[Any, list[Fault]]:
    """Return the file's content and its faults. Ignore the content if there are any.

    JSON that parsers read differently, such as a repeated key, is a fault.
    """
    try:
        data = read_pinned(file, MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            problem = "size", f"The file is over {MAX_BYTES:,} bytes.", "Split or shorten it."
        else:
            faults: list[Fault] = []
            return _to_plain(json.loads(data, object_pairs_hook=_Pairs), (), faults), faults
    except OSError as error:
        problem = "file", f"The file cannot be read: {error.strerror}.", "Check its path."
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = "json", f"Line {line} is not UTF-8.", "Save the file as UTF-8."
    except json.JSONDecodeError as error:
        problem = (
            "json",
            f"Broken JSON at line {error.lineno}, column {error.colno}: {error.msg}.",
            "Mend it; JSON has double quotes, no comments and no trailing commas.",
        )
    except ValueError:
        problem = "json", "A number has too many digits.", "Shorten it."
    except RecursionError:
        problem = "size", *_TOO_DEEP
    return None, [Fault((), *problem)]


def _to_plain(value: Any, place: Place, faults: list[Fault]) -> Any:
    """Turn each `_Pairs` into a dict, and add what is wrong on the way to `faults`."""
    if isinstance(value, list) and len(place) >= MAX_DEPTH:
        faults.append(Fault(place, "size", *_TOO_DEEP))
        return None
    if isinstance(value, _Pairs):
        faults.extend(
            Fault((*place, key), "repeated-key", f"The key {quote(key)} is repeated.", "Keep one.")
            for key, count in Counter(key for key, _ in value).items()
            if count > 1
        )
        return {key: _to_plain(item, (*place, key), faults) for key, item in value}
    if isinstance(value, list):
        return [_to_plain(item, (*place, i), faults) for i, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        faults.append(Fault(place, "json", "The number is not finite.", "Write one that is."))
    return value
