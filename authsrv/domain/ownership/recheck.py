"""Asking an outside source about owners, and acting on the answer."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.batches import chunks
from authsrv.core.errors import Unavailable
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.logs import logging_failure
from authsrv.core.node import Node
from authsrv.core.outbound.resilience import Backoff, Bulkhead
from authsrv.domain.agents.agents import NO_REPLY, Owners, was_made_here
from authsrv.domain.agents.models import (
    Agent,
    Ownership,
    OwnershipStatus,
    SourceKind,
    who_answers_for,
)
from authsrv.domain.connections.models import EndReason
from authsrv.domain.connections.revoke import EndedConnection
from authsrv.domain.connections.validation import (
    BEARERS,
    TOKENS,
    TokenContext,
    Unconfirmed,
    is_valid,
    require_owner,
)
from authsrv.domain.outbox.notify import notify
from authsrv.domain.ownership import statuses
from authsrv.domain.ownership.sources import TRIES, Unanswered, ask, calling_source, sources_of
from authsrv.domain.ownership.statuses import OwnershipRow

log = logging.getLogger(__name__)

_RECENT = timedelta(hours=1)


def probe_is_broken(node: Node, source: SourceKind, since: datetime | None = None) -> bool:
    """Ask the source about a sample, store the answers, and return whether it seems broken."""
    now, size = node.clock(), sources_of(node)[source].batch_size
    if source is SourceKind.API:
        # An API that was only just configured has no agents to sample until some have moved to it.
        with node.session() as db:
            unasked = Ownership.answered_at.is_(None)
            local = statuses.sample(db, SourceKind.DATABASE, now, size, unasked)
        if local:
            _ask_and_count(node, SourceKind.DATABASE, local)
    with node.session() as db:
        sample = statuses.sample(db, source, now, size)
    if len(sample) < statuses.MANY:
        return False
    counts = _ask_and_count(node, source, sample)
    if counts[None] == len(sample) or statuses.is_suspect(counts):
        return True
    with node.session() as db:
        return statuses.disowns_many(db, source, since or now - _RECENT, now)


def _ask_and_count(
    node: Node, source: SourceKind, ownerships: Sequence[OwnershipRow]
) -> Counter[OwnershipStatus | None]:
    """Ask about these ownerships, commit the answers, and count each status (None is unknown)."""
    answers, asked_at = ask(node, source, [one.agent_id for one in ownerships])
    with node.session.begin() as db:
        noted = statuses.note_answers(db, source, ownerships, answers, asked_at, node.clock())
    return Counter(noted.values())


def advice(broken: SourceKind) -> str:
    return (
        f"The {broken.label} may be broken, so the agents that it disowns are paused, not ended."
        " Mend it, or run `authsrv sweep --force` if it is right."
    )


def end(node: Node, final_ids: Sequence[int], since: datetime) -> list[EndedConnection]:
    with node.session.begin() as db:
        ended = statuses.settle(db, final_ids, statuses.is_final(since), node.clock())
        notify_ended(node, db, ended)
    return ended


def notify_ended(node: Node, db: Session, ended: Iterable[EndedConnection]) -> None:
    for one in {(one.user_id, one.agent_id): one for one in ended}.values():
        is_gone = one.end_reason is EndReason.AGENT_GONE
        notify(node, db, one.user_id, "ownership_ended", agent=one.agent_name, is_gone=is_gone)


def note(
    node: Node,
    source: SourceKind,
    agent_ids: Sequence[str],
    answers: Mapping[str, Owners],
    asked_at: datetime,
) -> Sequence[int]:
    """Commit the answers. Return the ids of the ownerships that are now ready to be ended."""
    these, asked = Ownership.agent_id.in_(agent_ids), who_answers_for(source)
    with node.session.begin() as db:
        ownerships = statuses.find_ownerships(db, source, these)
        if asked is not source:  # a local agent may have moved while we asked
            ownerships += statuses.find_ownerships(db, asked, these)
        statuses.note_answers(db, source, ownerships, answers, asked_at, node.clock())
        return statuses.disowned_ids(db, asked, these, statuses.is_final(asked_at))


def confirm(
    node: Node, source: SourceKind, agent_ids: Sequence[str]
) -> tuple[Mapping[str, Owners], datetime]:
    """Ask now, and end the access of earlier owners unless the source seems broken."""
    answers, asked_at = ask(node, source, agent_ids)
    final = note(node, source, agent_ids, answers, asked_at)
    if final and not probe_is_broken(node, who_answers_for(source)):
        end(node, final, asked_at)
    return answers, asked_at


def ask_owners(
    node: Node, db: Session, source: SourceKind, agent_id: str
) -> tuple[Owners, datetime]:
    """Commit, and `confirm` one agent for a request that cannot go on without the answer."""
    with calling_source(node, db):
        answers, asked_at = confirm(node, source, [agent_id])
    if agent_id not in answers:
        raise Unanswered(node, source)
    return answers[agent_id], asked_at


def move_claimed(node: Node, agent_ids: Sequence[str]) -> None:
    """Ask the agents API about the local agents among these, and move any that it has claimed."""
    if (api := sources_of(node).agents_api) is None:
        return
    local = select(Agent.id).where(Agent.source == SourceKind.DATABASE)
    for some in chunks(agent_ids, api.batch_size):
        with node.session() as db:
            ids = db.scalars(local.where(Agent.id.in_(some))).all()
        if ids:
            answers, _ = confirm(node, SourceKind.DATABASE, ids)
            if not all(key in answers or was_made_here(key) for key in ids):
                raise Unanswered(node, SourceKind.DATABASE)


def report_sale(node: Node, agent_id: str, resource_url: str) -> list[EndedConnection]:
    """Recheck an agent that the operator says was sold, and revoke without any grace period."""
    source = _source_of(node, agent_id)
    if source is None or (source is SourceKind.DATABASE and sources_of(node).agents_api is None):
        return []
    answers, asked_at = ask(node, source, [agent_id])
    if agent_id not in answers:
        raise Unanswered(node, source)
    note(node, source, [agent_id], answers, asked_at)
    with node.session.begin() as db:
        now = node.clock()
        lost = statuses.disowned_ids(db, who_answers_for(source), Ownership.agent_id == agent_id)
        ended = statuses.settle(db, lost, statuses.is_disowned(), now)
        notify_ended(node, db, ended)
        detail: dict[str, Any] = {"resource": resource_url, "ended": len(ended)}
        record(db, EventKind.AGENT_SALE_REPORTED, Actor.OPERATOR, now, agent_id=agent_id, **detail)
    return ended


def _source_of(node: Node, agent_id: str) -> SourceKind | None:
    with node.session() as db:
        return db.scalar(select(Agent.source).where(Agent.id == agent_id))


class _Lane:
    """The threads and back-off timers for agents that authsrv made, or for all others."""

    def __init__(self, node: Node, waiting: Bulkhead) -> None:
        self.waiting = waiting
        self.pool = ThreadPoolExecutor(Rechecks.THREADS, "recheck")
        self.running: dict[str, Future[None]] = {}
        self.backoff = {kind: Backoff(node.clock, TRIES) for kind in SourceKind}


def rechecked(
    node: Node, db: Session, context: TokenContext | None, within: timedelta, resource_id: str = ""
) -> TokenContext | None:
    """If a bearer token's owner was checked too long ago: commit, recheck, and read it again."""
    now = node.clock()
    if context and is_valid(context, BEARERS, resource_id or context.resource_id, now):
        try:
            require_owner(node, context, within, now)
        except Unconfirmed:
            db.commit()
            node.shared(Rechecks).wait(context.agent_id)
            return TOKENS.find(db, context.digest)
    return context


class Rechecks:
    """Rechecks owners in the background. All the requests for one agent share one lookup.

    Tool calls start these lookups, so they back off if an agent stays unconfirmed or a source
    fails. Agents that authsrv created keep working without an answer, so they have their own
    threads and never queue behind a source that hangs.
    """

    THREADS = 8
    MAX_WAITING = 64
    MAX_REMEMBERED = 10_000
    WAIT_SECONDS = 4  # how long a request waits; the lookup itself goes on
    CLAIM_SECONDS = 0.5  # seconds that the API gets to claim an agent that authsrv made
    PROBE_INTERVAL = 60  # seconds before a source that seemed broken is sampled again

    def __init__(self, node: Node) -> None:
        self._node = node
        self._lock = threading.Lock()
        self._local, self._outside = _Lane(node, Bulkhead()), _Lane(node, node.source_calls)
        self._probe_backoff = {kind: Backoff(node.clock) for kind in SourceKind}
        self._agent_backoff = lru_cache(self.MAX_REMEMBERED)(lambda _: Backoff(node.clock, TRIES))

    def start(self, agent_id: str) -> Future[None]:
        lane = self._lane(agent_id)
        with self._lock:
            if agent_id not in lane.running:
                if len(lane.running) >= self.MAX_WAITING:
                    cause = f"{self.MAX_WAITING} lookups are waiting for a source"
                    raise Unavailable("Too many owners are waiting to be confirmed.", cause=cause)
                lane.running[agent_id] = lane.pool.submit(self._run, agent_id)
            return lane.running[agent_id]

    def wait(self, agent_id: str) -> None:
        with self._lane(agent_id).waiting:
            wait([self.start(agent_id)], self.WAIT_SECONDS)

    def close(self) -> None:
        """Cancel the queued lookups, which would delay the exit if a source is hanging."""
        for lane in (self._local, self._outside):
            lane.pool.shutdown(wait=False, cancel_futures=True)

    def _lane(self, agent_id: str) -> _Lane:
        return self._local if was_made_here(agent_id) else self._outside

    def _run(self, agent_id: str) -> None:
        with logging_failure("recheck of an owner"):
            self._recheck(agent_id)
        with self._lock:
            del self._lane(agent_id).running[agent_id]

    def _recheck(self, agent_id: str) -> None:
        node, of_agent = self._node, self._agent_backoff(agent_id)
        if of_agent.seconds_left() or (source := _source_of(node, agent_id)) is None:
            return
        answers, asked_at = NO_REPLY, node.clock()
        # An agent that authsrv made keeps working even if the agents API does not answer.
        optional = source is SourceKind.DATABASE and was_made_here(agent_id)
        if not (of_source := self._lane(agent_id).backoff[source]).seconds_left():
            if optional and (api := sources_of(node).agents_api):
                answers = api.claims([agent_id], self.CLAIM_SECONDS)
            else:
                answers, asked_at = ask(node, source, [agent_id])
            of_source.note(failed=answers is NO_REPLY)
        elif not optional:
            return
        final = note(node, source, [agent_id], answers, asked_at)
        if final and not self._probe_at_intervals(who_answers_for(source)):
            end(node, final, asked_at)
        with node.session() as db:
            of_agent.note(failed=agent_id not in answers or statuses.is_paused(db, agent_id))

    def _probe_at_intervals(self, source: SourceKind) -> bool:
        if self._probe_backoff[source].seconds_left():
            return True
        if broken := probe_is_broken(self._node, source):
            self._probe_backoff[source].note(failed=True, at_least=self.PROBE_INTERVAL)
            log.error("%s", advice(source))
        return broken
