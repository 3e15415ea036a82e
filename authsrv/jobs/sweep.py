"""The ownership sweep: confirm the owner of every agent that has a live connection."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement

from authsrv.agents.models import Ownership, SourceKind, Standing
from authsrv.connections.revoke import Ended
from authsrv.lifecycle import ownership
from authsrv.lifecycle.agents import end_unowned
from authsrv.lifecycle.ownership import Holding
from authsrv.services import notices, recheck
from authsrv.services.node import Node

OUTSIDE = (SourceKind.API, SourceKind.REGISTRY)
SILENCE = timedelta(minutes=1)  # then a source that hangs is left until the next sweep
ENDINGS_AT_ONCE = 200


@dataclass(frozen=True)
class Checked:
    """One more batch is done."""

    count: int


@dataclass(frozen=True)
class Held:
    """A source may be broken, so the agents that it disowns were paused instead of ended."""

    source: SourceKind


@dataclass(frozen=True)
class Totals:
    """The last step: the standings of the agents still connected. None is "unknown"."""

    standings: Counter[Standing | None]


Step = Checked | Held | Ended | Totals


class _Silence:
    def __init__(self, node: Node) -> None:
        self._clock = node.clock
        self._since = node.clock()

    def is_too_long(self, *, heard: bool) -> bool:
        if heard:
            self._since = self._clock()
        return self._clock() - self._since > SILENCE


def count_due(node: Node, started_at: datetime) -> int:
    with node.session() as db:
        return sum(ownership.count_holdings(db, source, *_due(started_at)) for source in OUTSIDE)


def sweep(
    node: Node, started_at: datetime, *, force: bool = False, dry_run: bool = False
) -> Iterator[Step]:
    """Check whatever has not been asked about since `started_at`, so that a run can be resumed.

    Yields after each commit. A dry run stores nothing.
    """
    with node.session() as db:
        ended = end_unowned(db, node.clock())
        notices.ownership_ended(node, db, ended)
        if not dry_run:
            db.commit()
    yield from ended

    standings: Counter[Standing | None] = Counter()
    for source in OUTSIDE:
        if dry_run:
            standings += yield from _rehearse(node, source, started_at, force)
        elif source in node.sources:
            yield from map(Checked, _check(node, source, *_due(started_at)))
            yield from _settle(node, source, started_at, force)
    if not dry_run:
        # Read back, not added up: another sweep may have done part of the work.
        with node.session() as db:
            standings = ownership.count_standings(db, started_at, node.clock())
    yield Totals(standings)


def _check(node: Node, source: SourceKind, *which: ColumnElement[bool]) -> Iterator[int]:
    silence = _Silence(node)
    for batch in _batches(node, source, *which):
        if silence.is_too_long(heard=recheck.check(node, source, batch)[None] < len(batch)):
            return
        yield len(batch)


def _settle(node: Node, source: SourceKind, started_at: datetime, force: bool) -> Iterator[Step]:
    """End only what the source disowns a second time: it may have been wrong for part of a run."""
    again_at = node.clock()
    for _ in _check(node, source, ownership.is_disowned(), Ownership.asked_at < again_at):
        yield Checked(0)
    # Listed before the source is judged, so that nothing it says afterwards ends unjudged.
    with node.session() as db:
        disowned = ownership.disowned_ids(db, source, Ownership.answered_at >= again_at)
    if disowned and not force and recheck.seems_broken(node, source, started_at):
        yield Held(source)
        return
    for start in range(0, len(disowned), ENDINGS_AT_ONCE):
        yield from recheck.end(node, disowned[start : start + ENDINGS_AT_ONCE])


def _rehearse(
    node: Node, source: SourceKind, started_at: datetime, force: bool
) -> Generator[Step, None, Counter[Standing | None]]:
    """Check and settle each batch in a transaction that is rolled back."""
    standings: Counter[Standing | None] = Counter()
    would_end: list[Ended] = []
    silence, given_up = _Silence(node), False
    for batch in _batches(node, source, *_due(started_at)):
        if given_up:
            standings[None] += len(batch)
            continue
        answers, asked_at = recheck.ask_about(node, source, batch)
        given_up = silence.is_too_long(heard=bool(answers))
        with node.session() as db:
            noted = ownership.note_answers(db, batch, answers, asked_at)
            would_end += ownership.settle(db, [one.id for one in batch if noted[one]], asked_at)
        standings.update(noted.values())
        yield Checked(len(batch))
    if ownership.is_suspect(standings) and not force:
        yield Held(source)
    else:
        yield from would_end
        del standings[Standing.DISOWNED], standings[Standing.GONE]
    return standings


def _due(started_at: datetime) -> list[ColumnElement[bool]]:
    return [Ownership.asked_at < started_at, ownership.in_use(started_at)]


def _batches(
    node: Node, source: SourceKind, *which: ColumnElement[bool]
) -> Iterator[list[Holding]]:
    size = node.sources[source].batch_size if source in node.sources else 500
    rest: list[ColumnElement[bool]] = []
    earliest = node.clock()
    while True:
        # If the clock steps back, what this run has asked about must not look due again.
        earliest = min(earliest, node.clock())
        unasked = Ownership.asked_at < earliest
        with node.session() as db:
            batch = ownership.holdings(db, source, unasked, *which, *rest, limit=size)
        if not batch:
            return
        yield batch
        rest = [ownership.after(batch[-1])]
