"""Limits as values, as people type them, and in words. Nothing here reads a request or a table."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from authsrv.core.errors import RequestError
from authsrv.core.text import compact, parse_amount
from authsrv.domain.accounts.step_up import Change
from authsrv.domain.agents.models import DAILY, MONTHLY, PERIODS, Period
from authsrv.domain.resources.models import Confirm, Resource
from authsrv.guard.protocol.write_fields import dollars

_CONFIRM_WORDS = {Confirm.SITE: "on this site", Confirm.CHAT: "in the chat", Confirm.NEVER: "never"}
_UNSET_WORDS = {"tools": "all", "expires_at": "none", "ask_above": "always ask"}

# Some of the limits, by their names in `Limits`. None lifts a limit, and one that is left out is
# not set. A person gives `expires_at` as a `date`, the last day, and a program to the second.
LimitFields = Mapping[str, Any]


@dataclass(frozen=True)
class Limits:
    """None is "no limit". The daily and monthly ones are the agent's, shared by its connections."""

    confirm: Confirm = Confirm.SITE
    per_write: Decimal | None = None
    tools: frozenset[str] | None = None
    expires_at: datetime | None = None
    daily: Decimal | None = None
    ask_above: Decimal | None = None  # writes up to this run unasked; with None, none does
    monthly: Decimal | None = None

    @property
    def of_agent(self) -> "Limits":
        """Only the limits that are the agent's."""
        return Limits(daily=self.daily, monthly=self.monthly)

    @property
    def by_period(self) -> dict[Period, Decimal]:
        """Those of the agent's limits that are set."""
        amounts = {period: getattr(self, period.name) for period in PERIODS}
        return {period: amount for period, amount in amounts.items() if amount is not None}

    def updated(self, fields: LimitFields) -> "Limits":
        """Return these limits with some replaced. Typing the present last day keeps its time."""
        if type(day := fields.get("expires_at")) is date:
            end = end_of_day(day)
            is_same = last_day(end) == last_day(self.expires_at)
            fields = {**fields, "expires_at": self.expires_at if is_same else end}
        return replace(self, **fields)

    def or_else(self, other: "Limits") -> "Limits":
        """Return these limits, with the agent's from `other` where these set none."""
        amounts = other.by_period | self.by_period
        return replace(self, daily=amounts.get(DAILY), monthly=amounts.get(MONTHLY))

    def always_asking(self) -> "Limits":
        """Return these limits, with every write approved on the site."""
        return replace(self, confirm=Confirm.SITE, ask_above=None)


class InvalidLimits(RequestError):
    """`errors` has a message for each faulty field, under the field's public name."""

    def __init__(self, errors: Mapping[str, str], *, cause: str | None = None) -> None:
        super().__init__(" ".join(errors.values()), cause=cause)
        self.errors = errors


def _confirm(text: str) -> Confirm:
    if text not in list(Confirm):
        raise RequestError("Choose a way to confirm.")
    return Confirm(text)


def _amount(typed: object) -> Decimal | None:
    return None if typed is None or not str(typed).strip() else parse_amount(str(typed))


def _day(typed: str) -> date | None:
    if not (text := compact(typed)):
        return None
    with suppress(ValueError):
        if (day := date.fromisoformat(text)) < date.max:  # the last of all days has no end
            return day
    raise RequestError("Write it as year-month-day, such as 2030-12-31.")


# For each limit: its public name, which forms, JSON and commands use, and how it is read.
_FIELDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "confirm": ("confirm", _confirm),
    "per_write": ("write_limit", _amount),
    "tools": ("tools", lambda names: None if names is None else frozenset(names)),
    "expires_at": ("end_date", _day),
    **{period.name: (period.field, _amount) for period in PERIODS},
    "ask_above": ("ask_above", lambda typed: _amount(typed) or None),
}
PUBLIC_NAMES = {name: public for name, (public, _) in _FIELDS.items()}


def parse_limits(typed: Mapping[str, object], resource: Resource | None = None) -> LimitFields:
    """Validate limits from a form, a JSON body or a command. `resource` only words the errors."""
    fields, errors = {}, {}
    for name, (public, parse) in _FIELDS.items():
        try:
            if public in typed:
                fields[name] = parse(typed[public])
        except RequestError as refusal:
            errors[public] = f"{label(name, resource)}: {refusal.message}"
    if errors:
        raise InvalidLimits(errors)
    return fields


def end_of_day(day: date) -> datetime:
    return datetime.combine(day, time(), UTC) + timedelta(days=1)


def last_day(expires_at: datetime | None) -> str:
    return (expires_at - timedelta.resolution).date().isoformat() if expires_at else ""


def last_day_in_words(expires_at: datetime) -> str:
    day = date.fromisoformat(last_day(expires_at))
    return f"{day.day} {day:%B %Y}"


def label(name: str, resource: Resource | None) -> str:
    trades = resource is None or resource.is_about_trading
    return {
        "confirm": "Confirmation",
        "per_write": "Most per trade" if trades else "Most per action",
        "tools": "Allowed actions",
        "expires_at": "Last day",
        **{period.name: f"Most per {period.span}" for period in PERIODS},
        "ask_above": "Ask only above",
    }[name]


def in_words(limits: Limits, name: str) -> str:
    """Return the value of one limit, for a person."""
    match getattr(limits, name):
        case None:
            return _UNSET_WORDS.get(name, "no limit")
        case Confirm() as confirm:
            return _CONFIRM_WORDS[confirm]
        case Decimal() as amount:
            return dollars(amount)
        case datetime() as end:
            return last_day_in_words(end)
        case tools:
            return ", ".join(sorted(tools)) or "none"


def differences(one: Limits, other: Limits) -> list[str]:
    """Return the names of the limits that differ."""
    return [name for name in PUBLIC_NAMES if getattr(one, name) != getattr(other, name)]


def limit_changes(
    before: Limits, after: Limits, resource: Resource | None, *, is_new: bool = False
) -> list[Change]:
    """Describe the limits that change. For a new connection, also those that it inherits."""
    changed = differences(before, after)
    had = differences(before, Limits()) if is_new else changed
    listed = dict.fromkeys(changed + had)
    return [
        Change(
            label(name, resource),
            in_words(after, name),
            in_words(before, name) if name in changed and name in had else None,
        )
        for name in listed
    ]


def sentences(
    template: str, names: Iterable[str], limits: Limits, resource: Resource | None
) -> list[str]:
    """Fill `template` with the `label` and `value` of each of the named limits."""
    return [
        template.format(label=label(name, resource), value=in_words(limits, name)) for name in names
    ]
