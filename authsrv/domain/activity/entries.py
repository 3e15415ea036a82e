"""One row of a user's activity: a trade with its steps, or a change of access."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from enum import StrEnum, auto
from typing import Any

from authsrv.core.events import Actor, Event, EventKind
from authsrv.domain.connections.models import Connection
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.states import LIFETIME, state_of


class State(StrEnum):
    """What became of a trade, as its owner thinks of it."""

    DONE = auto()
    ANSWERED = auto()  # only the app, which has the answer, can tell whether it worked
    WAITING = auto()
    APPROVED = auto()
    RUNNING = auto()
    UNKNOWN = auto()
    FAILED = auto()
    NOT_RUN = auto()
    REFUSED = auto()
    REJECTED = auto()
    EXPIRED = auto()
    CANCELLED = auto()
    ACCESS = auto()  # not a trade, but a change of access

    @property
    def label(self) -> str:
        return _LABELS.get(self, self.capitalize())


_LABELS = {
    State.UNKNOWN: "Outcome unknown",
    State.NOT_RUN: "Changed nothing",
    State.ACCESS: "Change of access",
}
_STATES = {
    WriteState.SUCCEEDED: State.DONE,
    WriteState.PENDING: State.WAITING,
    WriteState.SUPERSEDED: State.CANCELLED,
    WriteState.ENDED: State.CANCELLED,
}


@dataclass(frozen=True)
class EntryStep:
    kind: str  # an event's, or `write.expired` or `write.ended`, which no event records
    at: datetime
    actor: Actor
    detail: Mapping[str, Any]
    by: str | None = None  # the sign-in method of the person who did it
    times: int = 1  # an app may be refused again and again

    @property
    def remark(self) -> str | None:
        return self.detail.get("reason") or self.detail.get("note")

    @property
    def expires_at(self) -> datetime | None:
        """When the connection will end, if this change of access set an end date."""
        text = self.detail.get("expires_at")
        return datetime.fromisoformat(text).astimezone(UTC) if text else None


@dataclass(frozen=True)
class ActivityEntry:
    at: datetime
    state: State
    agent_id: str | None
    connection: Connection | None
    steps: Sequence[EntryStep]  # oldest first; a change of access has one
    write: WriteRow | None = None  # None also for a call that was refused outright

    @property
    def summary(self) -> str:
        return self.write.summary if self.write else self.steps[0].detail.get("summary", "")

    @property
    def amount(self) -> Decimal | None:
        if self.write:
            return self.write.amount
        usd = self.steps[0].detail.get("amount_usd")
        return None if usd is None else Decimal(usd)

    @property
    def payees(self) -> list[str]:
        """Whom a trade names, or whom a change of access is about."""
        if self.write:
            return self.write.payees or []
        detail = self.steps[0].detail
        return [detail["payee"]] if "payee" in detail else detail.get("payees", [])

    @property
    def approval(self) -> EntryStep | None:
        """This write's own approval, and not a lapsed one of a request that it renewed."""
        approvals = (step for step in self.steps if step.kind == EventKind.WRITE_APPROVED)
        own = (s for s in approvals if self.write and s.detail.get("write_id") == self.write.id)
        return next(own, None)

    @property
    def remark(self) -> str | None:
        """Why it was refused, or the note that came with its outcome."""
        if self.state is not State.REFUSED:
            return self.write.detail if self.write else None
        refusals = (step for step in reversed(self.steps) if step.kind == EventKind.WRITE_REFUSED)
        return next((step.remark for step in refusals), None)


def trade_entry(
    write: WriteRow, events: Sequence[Event], labels: Mapping[str, str], now: datetime
) -> ActivityEntry:
    """Describe a write. `events` are its own, and those of the requests that it renewed."""
    steps: list[EntryStep] = []
    for step in (_step(event, labels) for event in events):
        if steps and step.kind == EventKind.WRITE_REFUSED and step.remark == steps[-1].remark:
            steps[-1] = replace(step, times=steps[-1].times + 1)
        else:
            steps.append(step)
    exact, connection = state_of(write, now), write.connection
    if exact is WriteState.ENDED and (ended := connection.ending(now)):
        kind = "write.ended" if ended.at < write.expires_at else "write.expired"
        steps.append(EntryStep(kind, min(ended.at, write.expires_at), Actor.SYSTEM, {}))
        # Show it as expired once its time is up, because the filter by state does so.
        exact = exact if now < write.expires_at else WriteState.EXPIRED
    elif exact is WriteState.EXPIRED:
        steps.append(EntryStep("write.expired", min(write.expires_at, now), Actor.SYSTEM, {}))
    elif exact is WriteState.UNKNOWN and write.state is WriteState.RUNNING and write.started_at:
        steps.append(EntryStep("write.unknown", write.started_at + LIFETIME, Actor.SYSTEM, {}))
    if write.refusal and write.state is WriteState.APPROVED:
        state = State.REFUSED
    else:
        state = State.ANSWERED if write.assumed else _STATES.get(exact) or State(exact)
    return ActivityEntry(write.created_at, state, write.agent_id, connection, steps, write)


def event_entry(
    event: Event, connection: Connection | None, labels: Mapping[str, str]
) -> ActivityEntry:
    """Describe a change of access, or a call that was refused before it became a request."""
    state = State.REFUSED if event.kind == EventKind.WRITE_REFUSED else State.ACCESS
    return ActivityEntry(event.at, state, event.agent_id, connection, [_step(event, labels)])


def _step(event: Event, labels: Mapping[str, str]) -> EntryStep:
    identity = event.detail.get("identity")
    by = identity and labels.get(identity, "a sign-in that is no longer linked")
    return EntryStep(event.kind, event.at, event.actor, event.detail, by)
