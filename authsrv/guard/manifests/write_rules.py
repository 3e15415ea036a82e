"""Rules for a write as an action: its name, its tier and the way out of what it opens."""

import re

from authsrv.guard.manifests import abi, calls
from authsrv.guard.manifests.findings import Fault, Faults, quote
from authsrv.guard.manifests.model import Entry, WriteBlock

_READ_VERB = re.compile(r"(get|list|read|fetch|query|search|find|lookup|show|view)\b")


def write_faults(entry: Entry, app_id: str | None, transport: str | None) -> Faults:
    if transport not in ("contract_call", None):
        yield Fault(
            ("readOnly",),
            "transport",
            f"A write needs the transport contract_call, not {transport}.",
            "Move it to a manifest with that transport.",
        )
    if app_id is not None:
        yield from _name_faults(entry.action, app_id)
    if "write" not in abi.words(entry.billing_tier or "").split():
        message = f"{quote(entry.billing_tier)} is not a write tier."
        yield Fault(("billingTier",), "tier", message, 'Use "write".')
    if entry.fixture_params is None:
        message = "Every write needs example parameters."
        yield Fault(("fixtureParams",), "fixture", message, "Add some, with harmless values.")


def _name_faults(name: str, app_id: str) -> Faults:
    prefixed = name.startswith((f"{app_id}_", f"{app_id.replace('-', '_')}_"))
    verb = abi.words(name[len(app_id) + 1 :])
    fix = f"Name it like {app_id}_deposit."
    if not (prefixed and verb):
        yield Fault(("action",), "name", f"{name} is not {app_id}_<verb>.", fix)
    elif _READ_VERB.match(abi.words(name)) or _READ_VERB.match(verb):
        yield Fault(("action",), "name", f"{name} is a write, named like a read.", fix)


def exit_faults(write: WriteBlock, writes: dict[str, WriteBlock], unread: set[str]) -> Faults:
    """Check the write that closes a position. `unread` names actions that could not be parsed."""
    fix = "Name the write of this app that closes the position."
    if write.exit is None:
        if write.opens_position:
            yield Fault(("exit",), "exit", "It opens a position and has no exit.", fix)
    elif write.exit not in writes:
        if write.exit not in unread:
            yield Fault(("exit",), "exit", f"{quote(write.exit)} is not a write of this app.", fix)
    elif write.opens_position and writes[write.exit].call == write.call and _is_one_way(write):
        yield Fault(("exit",), "exit", f"{write.exit} makes the same call, so it is no exit.", fix)


def _is_one_way(write: WriteBlock) -> bool:
    """Return whether only amounts can vary. Such a call cannot undo itself, as a swap can."""
    function = abi.parse_function(write.call.function)
    chosen = [slot.kind for slot in calls.slots(write, function) if slot.param] if function else []
    return all(kind.startswith("uint") for kind in chosen)
