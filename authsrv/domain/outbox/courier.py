"""The threads that deliver the outbox. Every node runs them, and each message goes to one.

One thread watches for due messages, and starts up to `WIDTH` others for each lane. A service that
hangs therefore holds only its own threads. Delivery is at least once: a message is deleted after
it has been sent, so a crash between the two sends it again.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from threading import Lock, Thread

from sqlalchemy.orm import Session

from authsrv.core.db.engine import (
    DATABASE_SECONDS,
    OUTAGES,
    STATEMENT_TIMEOUT,
    queue_to_write,
    statement_timeout,
)
from authsrv.core.logs import logging_failure
from authsrv.core.node import Node
from authsrv.domain.outbox import queue
from authsrv.domain.outbox.models import Message, MessageKind
from authsrv.domain.outbox.notify import MAIL_LANE

log = logging.getLogger(__name__)

WIDTH = 4
POLL_SECONDS = 1  # for retries, and for what other nodes and commands left
FLUSH_SECONDS = 10
STOP_SECONDS = 2


# A sender returns None when it has finished with a message, or else a time to be called again.
Sender = Callable[[Node, Message], datetime | None]


class Courier:
    def __init__(
        self,
        node: Node,
        senders: Mapping[MessageKind, Sender],
        collect: Callable[[Node], bool],
    ) -> None:
        """`collect` is called each round. It may add messages, and returns True if it has more."""
        self._node, self._senders, self._collect = node, senders, collect
        self._bell = node.shared(queue.Doorbell)
        self._watcher: Thread | None = None
        self._starting = Lock()  # so that there is one watcher
        self._dispatching = Lock()  # so that a lane gets no more workers than its width
        self._workers: dict[Thread, str] = {}  # each with its lane
        self._sending: set[str] = set()  # the ids of their messages, which may outlast a lease
        self._stopping = self._stopped = False
        node.on_close.callback(self._stop)

    def start(self) -> None:
        """Start watching the outbox, unless this process already does."""
        with self._starting:
            if not (self._stopping or (self._watcher and self._watcher.is_alive())):
                self._watcher = Thread(target=self._watch, name="outbox", daemon=True)
                self._watcher.start()

    def flush(self, lanes: Collection[str] | None = None) -> None:
        """Try what is due, and wait a few seconds at most. A command calls this as it ends."""
        deadline = time.monotonic() + FLUSH_SECONDS
        with statement_timeout(DATABASE_SECONDS), logging_failure("outbox"):
            while time.monotonic() < deadline and self._dispatch(lanes):
                self._wait_for_workers(deadline)

    def _stop(self) -> None:
        """Let the tries that have begun finish. One that takes too long is left to its lease."""
        deadline = time.monotonic() + STOP_SECONDS
        self._stopping = True
        self._bell.set()
        if self._watcher:
            self._watcher.join(STOP_SECONDS)
        self._wait_for_workers(deadline)
        self._stopped = True

    def _wait_for_workers(self, deadline: float) -> None:
        for worker in list(self._workers):
            worker.join(deadline - time.monotonic())

    def _watch(self) -> None:
        STATEMENT_TIMEOUT.set(DATABASE_SECONDS)
        answering = True
        while not self._stopping:
            self._bell.clear()
            # An outage is logged when it begins, and not again each second.
            with logging_failure("outbox", quiet=not answering):
                answering = False
                self._dispatch()
                if self._collect(self._node):
                    self._bell.set()
                answering = True
            if not self._stopping:
                self._bell.wait(POLL_SECONDS)

    def _dispatch(self, lanes: Collection[str] | None = None) -> bool:
        """Start a worker for each due message whose lane has room. Return whether any is busy."""
        with self._dispatching, self._node.session() as db:
            self._workers = {one: lane for one, lane in self._workers.items() if one.is_alive()}
            for lane in queue.lanes(db) if lanes is None else lanes:
                if lane == MAIL_LANE and self._node.mailer is None:
                    continue  # left for a node that has a mail server
                due = queue.count_due(db, lane, self._node.clock(), WIDTH, list(self._sending))
                room = WIDTH - list(self._workers.values()).count(lane)
                for _ in range(0 if self._stopping else min(due, room)):
                    worker = Thread(target=self._work, args=[lane], name="outbox", daemon=True)
                    worker.start()
                    self._workers[worker] = lane
            return bool(self._workers)

    def _work(self, lane: str) -> None:
        """Deliver a lane's messages until none is due. One commit ends a try and starts another."""
        with statement_timeout(DATABASE_SECONDS), logging_failure("outbox"):
            with self._transaction() as db:
                message = self._claim(db, lane)
            while message:
                message = self._deliver(message)

    def _claim(self, db: Session, lane: str) -> Message | None:
        if self._stopping:
            return None
        return queue.claim(db, lane, self._node.clock(), list(self._sending))

    def _deliver(self, message: Message) -> Message | None:
        """Try a claimed message, and return the next one."""
        self._sending.add(message.id)
        try:
            outcome = self._send(message)
            if self._stopped:
                return None
            with self._transaction() as db:
                queue.record_try(db, message, outcome, self._node.clock())
                return self._claim(db, message.lane)
        finally:
            self._sending.discard(message.id)

    def _send(self, message: Message) -> queue.Outcome:
        try:
            return self._senders[message.kind](self._node, message)
        except queue.NotDelivered as failure:
            log.warning(
                "The %s message %s was not delivered: %s", message.kind, message.id, failure
            )
            return failure
        except OUTAGES:
            raise
        except Exception as failure:
            log.exception("The %s message %s could not be sent", message.kind, message.id)
            return queue.NotDelivered(type(failure).__name__)

    @contextmanager
    def _transaction(self) -> Iterator[Session]:
        with self._node.session.begin() as db:
            queue_to_write(db)
            yield db
