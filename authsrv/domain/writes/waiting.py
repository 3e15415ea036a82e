"""Calls that wait for the owner's answer.

A waiting call is only a future. One query, a few times a second, looks at the requests of all the
calls that wait on this node. So an answer given on any node is noticed, and no thread or database
connection is held meanwhile. LISTEN would be quicker, but neither SQLite nor PgBouncer has it.

The node also marks those requests with a short lease, so that their pages can say whether an app
is waiting. If the node dies, the lease runs out.
"""

import asyncio
import logging
from collections.abc import Collection
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from authsrv.core.db.engine import OUTAGES, changed, reason_for, statement_timeout
from authsrv.core.node import Node
from authsrv.domain.connections.models import live
from authsrv.domain.writes.models import WriteRow, WriteState
from authsrv.domain.writes.states import is_open

log = logging.getLogger(__name__)

LEASE = timedelta(seconds=10)
_DATABASE_SECONDS = 2


class Answers:
    """Use it through `node.shared`, on the node's event loop."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.waiting: dict[asyncio.Future[None], str] = {}  # each call's write id
        self._polling: asyncio.Task[None] | None = None

    async def wait(self, write_id: str) -> None:
        """Return once the request is not pending, or its owner could not be notified in time.

        The caller sets the time limit.
        """
        answered = asyncio.get_running_loop().create_future()
        self.waiting[answered] = write_id
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            await answered
        finally:
            del self.waiting[answered]

    async def _poll(self) -> None:
        pending: dict[str, datetime | None] = {}
        while self.waiting or pending:
            # The query costs more with more calls, and must leave time for introspection.
            await asyncio.sleep(0.25 if len(self.waiting) <= 250 else 0.5)
            calls = self.waiting.copy()
            write_ids = set(calls.values())
            abandoned, pending = pending.keys() - write_ids, {}
            try:
                pending = await asyncio.to_thread(self._still_pending, write_ids)
                for answered, write_id in calls.items():
                    if write_id not in pending and not answered.done():
                        answered.set_result(None)
                await asyncio.to_thread(self._update_leases, pending, abandoned)
            except OUTAGES as error:  # the calls go on waiting, since nothing is known
                log.error("The database failed: %s", reason_for(error))
                await asyncio.sleep(_DATABASE_SECONDS)

    def _update_leases(self, pending: dict[str, datetime | None], abandoned: set[str]) -> None:
        """If another node has a call for an abandoned request, it renews the lease at once."""
        now = self._node.clock()
        due = {key for key, until in pending.items() if until is None or until < now + LEASE / 2}
        for write_ids, until in (due, now + LEASE), (abandoned, None):
            if write_ids:
                with statement_timeout(_DATABASE_SECONDS), self._node.session.begin() as db:
                    note_on_pending(db, WriteRow.id.in_(write_ids), awaited_until=until)

    def _still_pending(self, write_ids: Collection[str]) -> dict[str, datetime | None]:
        """Return the requests that are still worth waiting for, each with the end of its lease."""
        now, among = self._node.clock(), WriteRow.id.in_(write_ids)
        leases = select(WriteRow.id, WriteRow.awaited_until).join(WriteRow.connection).where(among)
        pending = leases.where(is_open(now), live(now), WriteRow.state == WriteState.PENDING)
        in_time = WriteRow.notify_by.is_(None) | (WriteRow.notify_by > now)
        with statement_timeout(_DATABASE_SECONDS), self._node.session() as db:
            return dict(db.execute(pending.where(in_time)).all())


def is_awaited(write: WriteRow, now: datetime) -> bool:
    """Return whether a call waits for this request, or did until it was answered a moment ago."""
    return write.awaited_until is not None and now < write.awaited_until


def owner_was_not_told(write: WriteRow, now: datetime) -> bool:
    """Return whether a call that counted on a notification must now give its app the link."""
    return write.notify_by is not None and write.notify_by <= now


def note_on_pending(db: Session, which: ColumnElement[bool], **values: object) -> None:
    """Update pending requests. It skips those that are locked, and so cannot deadlock."""
    pending = select(WriteRow.id).where(which, WriteRow.state == WriteState.PENDING)
    free = pending.with_for_update(key_share=True, skip_locked=True).correlate(None)
    changed(db, update(WriteRow).where(WriteRow.id.in_(free)).values(**values))
