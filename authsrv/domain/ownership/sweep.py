"""The ownership sweep: confirm the owner of every agent that has a live connection."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, tuple_

from authsrv.core.clock import settled_time
from authsrv.core.db.batches import chunks
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.domain.agents.models import (
    Ownership,
    OwnershipStatus,
    SourceKind,
    is_unset,
    who_answers_for,
)
from authsrv.domain.connections.revoke import EndedConnection
from authsrv.domain.ownership import recheck, statuses
from authsrv.domain.ownership.sources import ask_in_batches, sources_of
from authsrv.domain.ownership.statuses import OwnershipRow, in_use
from authsrv.domain.ownership.transfers import end_unowned

OUTSIDE = (SourceKind.API, SourceKind.REGISTRY)
REVOKE_BATCH = 200


@dataclass
class Sweep:
    """One run, and its results. It skips what was asked about since `started_at`, and so resumes.

    A dry run checks in the same way, but settles each batch at once and then rolls it back.
    """

    node: Node
    started_at: datetime
    force: bool = False
    dry_run: bool = False
    ended: list[EndedConnection] = field(default_factory=list)
    held: list[SourceKind] = field(default_factory=list)  # they seem broken, so they end nothing
    counts: Counter[OwnershipStatus | None] = field(default_factory=Counter)  # None is unknown
    # What a dry run has rolled back, for the source that it is checking.
    _noted: dict[OwnershipRow, OwnershipStatus | None] = field(default_factory=dict)
    _would_end: list[EndedConnection] = field(default_factory=list)

    def count_due(self) -> int:
        kinds = [kind for source in OUTSIDE for kind in _kinds(self.node, source)]
        due = statuses.is_due(self.started_at, self.node.clock()), in_use(self.started_at)
        with self.node.session() as db:
            return sum(statuses.count_ownerships(db, kind, *due) for kind in kinds)

    def __iter__(self) -> Iterator[int]:
        """Run it. After each transaction, yield how many more ownerships have been checked."""
        node, started_at = self.node, self.started_at
        with node.session() as db:
            settled_time(db, node.clock())  # `is_final` goes by it
            self.ended += end_unowned(db, node.clock())
            recheck.notify_ended(node, db, self.ended)
            if not self.dry_run:
                db.commit()
        for source in OUTSIDE:
            if source in sources_of(node):
                for kind in _kinds(node, source):
                    yield from self._check(kind, started_at, in_use(started_at))
                if self.dry_run:
                    self._add_rolled_back(source)
                else:
                    yield from self._settle(source)
            # The totals come from the database, as another sweep may have done part of the work.
            with node.session() as db:
                for kind in _kinds(node, source):
                    self.counts.update(statuses.count_by_status(db, kind, started_at, node.clock()))

    def _check(
        self, kind: SourceKind, since: datetime, which: ColumnElement[bool]
    ) -> Iterator[int]:
        node, due = self.node, _due(self.node, kind, since, which)
        for batch, answers, asked_at in ask_in_batches(node, kind, due, lambda one: one.identity):
            if batch:
                with node.session() as db:
                    now = node.clock()
                    noted = statuses.note_answers(db, kind, batch, answers, asked_at, now)
                    if unknown := [one.id for one, status in noted.items() if status is None]:
                        statuses.note_unanswered(db, unknown, min(since, now), now)
                    if self.dry_run:
                        ids, is_final = [one.id for one in batch], statuses.is_final(asked_at)
                        self._would_end += statuses.settle(db, ids, is_final, now)
                        self._noted |= noted
                    else:
                        db.commit()
            yield len(batch)

    def _settle(self, source: SourceKind) -> Iterator[int]:
        """Ask again about disowned users, in case the source erred, and revoke those still so."""
        node, again_at = self.node, self.node.clock()
        yield from (0 for _ in self._check(source, again_at, statuses.is_disowned()))
        # List these before testing the source, so that no answer given after the test can revoke.
        with node.session() as db:
            disowned = statuses.count_ownerships(db, source, statuses.is_disowned())
            final = statuses.disowned_ids(db, source, statuses.is_final(again_at))
        if disowned and not self.force and recheck.probe_is_broken(node, source, self.started_at):
            self.held.append(source)
            return
        if self.force and final:
            with node.session.begin() as db:
                detail = {"source": source, "ownerships": len(final)}
                record(db, EventKind.SWEEP_FORCED, Actor.OPERATOR, node.clock(), **detail)
        for some in chunks(final, REVOKE_BATCH):
            self.ended += recheck.end(node, some, again_at)
            yield 0

    def _add_rolled_back(self, source: SourceKind) -> None:
        """Add a dry run's results to the totals. The database counts all of these as unknown."""
        noted, ended = self._noted, self._would_end
        self._noted, self._would_end = {}, []
        if statuses.is_suspect(Counter(noted.values())) and not self.force:
            self.held.append(source)
            ended = []
        self.ended += ended
        lost = {(one.agent_id, one.user_id) for one in ended}
        self.counts.update(noted[one] for one in noted if (one.agent_id, one.user_id) not in lost)
        self.counts[None] -= len(noted)


def _kinds(node: Node, source: SourceKind) -> list[SourceKind]:
    """Return the kinds of agent that a source is asked about."""
    kinds = [source, SourceKind.DATABASE] if source in sources_of(node) else [source]
    return [kind for kind in kinds if who_answers_for(kind) is source]


def _due(
    node: Node, kind: SourceKind, started_at: datetime, which: ColumnElement[bool]
) -> Iterator[OwnershipRow]:
    """Yield the ownerships to check: first those never checked, then the least recently checked."""
    size = sources_of(node)[who_answers_for(kind)].batch_size
    for never_checked in (True, False):
        order: list[Any] = [Ownership.id] if never_checked else [Ownership.asked_at, Ownership.id]
        rest = which
        while True:
            # If the clock steps back, what this run has asked about must not look due again.
            started_at = min(started_at, node.clock())
            unset = is_unset(Ownership.asked_at, node.clock())
            due = unset if never_checked else Ownership.asked_at < started_at
            with node.session() as db:
                page = statuses.find_ownerships(db, kind, due, rest, order=order, limit=size)
            if not page:
                break
            yield from page
            rest = which & (tuple_(*order) > tuple(getattr(page[-1], one.key) for one in order))
