"""Asking an outside source about owners, and acting on the answer."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import datetime, timedelta

from authsrv.agents.models import Agent, Ownership, SourceKind, Standing
from authsrv.agents.sources import Owners
from authsrv.connections.revoke import Ended
from authsrv.core.errors import Unavailable
from authsrv.lifecycle import ownership
from authsrv.lifecycle.ownership import Holding
from authsrv.services import notices
from authsrv.services.node import Node

log = logging.getLogger(__name__)

_RECENT = timedelta(hours=1)


def ask(
    node: Node, source: SourceKind, agent_ids: Sequence[str], expected: Container[str] = ()
) -> tuple[Mapping[str, Owners], datetime]:
    """The answers, and the time they hold for. A source no longer configured knows nothing."""
    asked_at = node.clock()
    known = node.sources.get(source)
    return known.owners(list(dict.fromkeys(agent_ids)), expected) if known else {}, asked_at


def ask_about(
    node: Node, source: SourceKind, holdings: Sequence[Holding]
) -> tuple[Mapping[str, Owners], datetime]:
    agent_ids = [holding.agent_id for holding in holdings]
    return ask(node, source, agent_ids, {holding.identity for holding in holdings})


def check(node: Node, source: SourceKind, holdings: Sequence[Holding]) -> Counter[Standing | None]:
    """Ask, store the answers, and count each standing. None is "unknown"."""
    answers, asked_at = ask_about(node, source, holdings)
    with node.session.begin() as db:
        return Counter(ownership.note_answers(db, holdings, answers, asked_at).values())


def seems_broken(node: Node, source: SourceKind, since: datetime | None = None) -> bool:
    """Earlier answers cannot show that a source has just broken, so ask it about a sample too."""
    now = node.clock()
    with node.session() as db:
        sample = ownership.sample(db, source, now, node.sources[source].batch_size)
    if len(sample) < ownership.MANY:
        return False
    standings = check(node, source, sample)
    if standings[None] == len(sample) or ownership.is_suspect(standings):
        return True
    with node.session() as db:
        return ownership.disowns_many(db, source, since or now - _RECENT, now)


def advice(broken: SourceKind) -> str:
    name = "agents API" if broken is SourceKind.API else "registry"
    return (
        f"The {name} may be broken, so the agents that it disowns are paused, not ended."
        " Mend it, or run `authsrv sweep --force` if it is right."
    )


def end(node: Node, disowned_ids: Sequence[int]) -> list[Ended]:
    with node.session.begin() as db:
        ended = ownership.settle(db, disowned_ids, node.clock())
        notices.ownership_ended(node, db, ended)
    return ended


def note(
    node: Node, source: SourceKind, agent_id: str, owners: Owners, asked_at: datetime
) -> Sequence[int]:
    """Store one answer. Returns the ownerships that it disowns, which are now paused."""
    this_agent = Ownership.agent_id == agent_id
    with node.session.begin() as db:
        holdings = ownership.holdings(db, source, this_agent)
        ownership.note_answers(db, holdings, {agent_id: owners}, asked_at)
        return ownership.disowned_ids(db, source, this_agent)


def recheck(
    node: Node, agent_id: str, *, doubted: Callable[[SourceKind], bool]
) -> list[Ended] | None:
    """Check one agent now; None if its source could not say. A doubted source only pauses."""
    with node.session() as db:
        agent = db.get(Agent, agent_id)
    if agent is None or agent.is_ours:
        return []
    answers, asked_at = ask(node, agent.source, [agent_id])
    if agent_id not in answers:
        return None
    disowned = note(node, agent.source, agent_id, answers[agent_id], asked_at)
    return end(node, disowned) if disowned and not doubted(agent.source) else []


class Rechecks:
    """One lookup for an agent however many requests wait on it, on threads of its own."""

    THREADS = 8
    MAX_WAITING = 64
    PATIENCE = 4  # seconds that a request waits; the lookup itself goes on
    DOUBT = timedelta(minutes=1)  # or each call of a paused agent would cost a whole sample

    def __init__(self, node: Node) -> None:
        self._node = node
        self._pool = ThreadPoolExecutor(self.THREADS, "recheck")
        self._lock = threading.Lock()
        self._running: dict[str, Future[None]] = {}
        self._doubted_until: dict[SourceKind, datetime] = {}

    def start(self, agent_id: str) -> Future[None]:
        with self._lock:
            if agent_id not in self._running:
                if len(self._running) >= self.MAX_WAITING:
                    raise Unavailable("Too many owners are waiting to be confirmed.")
                self._running[agent_id] = self._pool.submit(self._run, agent_id)
            return self._running[agent_id]

    def wait(self, agent_id: str) -> None:
        with self._node.source_calls:
            wait([self.start(agent_id)], self.PATIENCE)

    def close(self) -> None:
        """Drop those not begun: behind a source that hangs, they would hold up the exit."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _run(self, agent_id: str) -> None:
        try:
            recheck(self._node, agent_id, doubted=self._doubted)
        except Exception:
            log.exception("An owner could not be rechecked")
        finally:
            with self._lock:
                del self._running[agent_id]

    def _doubted(self, source: SourceKind) -> bool:
        now = self._node.clock()
        if now < self._doubted_until.get(source, now):
            return True
        if broken := seems_broken(self._node, source):
            self._doubted_until[source] = self._node.clock() + self.DOUBT
            log.error("%s", advice(source))
        return broken
