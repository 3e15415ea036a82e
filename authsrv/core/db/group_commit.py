"""Group commit: on SQLite, small transactions that are waiting share one write to the disk.

SQLite has one writer at a time, and a commit costs more than a few statements do. PostgreSQL
groups commits by itself, so there each caller runs its own.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from sqlalchemy.orm import Session

from authsrv.core.db.engine import OUTAGES, queue_to_write
from authsrv.core.node import Node

T = TypeVar("T")


class _Job(NamedTuple):
    work: Callable[[Session], Any]
    outcome: Future[Any]


class GroupCommit:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._waiting: SimpleQueue[_Job] = SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "commits")
        node.on_close.callback(self._thread.shutdown)

    def run(self, db: Session, work: Callable[[Session], T]) -> T:
        """Call `work`, and return its result once that is committed. `db` must have no changes.

        `work` may get another session, on another thread, and may be rolled back and
        called again. So it must touch nothing but the database, and return no ORM object.
        """
        if self._node.engine.name != "sqlite":
            result = work(db)
            db.commit()
            return result
        db.close()  # if waiting callers kept their connections, none might be left to commit on
        outcome: Future[T] = Future()
        context = copy_context()
        self._waiting.put(_Job(lambda session: context.run(work, session), outcome))
        self._thread.submit(self._commit_waiting)
        return outcome.result()

    def _commit_waiting(self) -> None:
        if jobs := [self._waiting.get() for _ in range(self._waiting.qsize())]:
            self._commit(jobs)

    def _commit(self, jobs: list[_Job]) -> None:
        try:
            with self._node.session.begin() as db:
                queue_to_write(db)
                results = [job.work(db) for job in jobs]
        except Exception as error:
            for job in jobs:
                if len(jobs) == 1 or isinstance(error, OUTAGES):
                    job.outcome.set_exception(error)
                else:  # one caller's refusal must not fail the others
                    self._commit([job])
        else:
            for job, result in zip(jobs, results, strict=True):
                job.outcome.set_result(result)
