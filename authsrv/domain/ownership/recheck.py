"""Asking an outside source about owners, and acting on the answer."""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import datetime, timedelta
from functools import lru_cache

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.backoff import Backoff
from authsrv.core.errors import Unavailable
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.node import Node
from authsrv.domain.agents.agents import was_made_here
from authsrv.domain.agents.freshness import who_answers_for
from authsrv.domain.agents.models import Agent, Ownership, OwnershipStatus, SourceKind
from authsrv.domain.connections import notices
from authsrv.domain.connections.models import TokenKind
from authsrv.domain.connections.revoke import EndedConnection
from authsrv.domain.connections.validation import TokenContext, Validity, find_token, validate_token
from authsrv.domain.ownership import statuses
from authsrv.domain.ownership.answers import NO_REPLY, Owners
from authsrv.domain.ownership.sources import sources_of
from authsrv.domain.ownership.statuses import OwnershipRow

log = logging.getLogger(__name__)

TRIES = 3  # failures in a row after which a source is left alone
_RECENT = timedelta(hours=1)


class Unanswered(Unavailable):
    def __init__(self, node: Node, source: SourceKind) -> None:
        asked = who_answers_for(source)
        fault = (
            "did not say who owns the agent" if asked in sources_of(node) else "is not configured"
        )
        super().__init__(
            "We could not confirm who owns this agent. Try again in a moment.",
            cause=f"the {asked.label} {fault}",
        )


def ask(
    node: Node, source: SourceKind, agent_ids: Sequence[str], expected: Container[str] = ()
) -> tuple[Mapping[str, Owners], datetime]:
    """The answers, and the time they hold for. A source no longer configured knows nothing."""
    asked_at, ids = node.clock(), list(dict.fromkeys(agent_ids))
    if source is SourceKind.DATABASE and (api := sources_of(node).agents_api):
        return api.claims(ids), asked_at
    known = sources_of(node).get(source)
    return known.owners(ids, expected) if known else NO_REPLY, asked_at


def seems_broken(node: Node, source: SourceKind, since: datetime | None = None) -> bool:
    """Earlier answers cannot show that a source has just broken, so ask it about a sample too."""
    now, size = node.clock(), sources_of(node)[source].batch_size
    if source is SourceKind.API:
        # An API that was only just configured has no agents to sample until some have moved to it.
        with node.session() as db:
            unasked = Ownership.answered_at.is_(None)
            local = statuses.sample(db, SourceKind.DATABASE, now, size, unasked)
        if local:
            _check(node, SourceKind.DATABASE, local)
    with node.session() as db:
        sample = statuses.sample(db, source, now, size)
    if len(sample) < statuses.MANY:
        return False
    standings = _check(node, source, sample)
    if standings[None] == len(sample) or statuses.is_suspect(standings):
        return True
    with node.session() as db:
        return statuses.disowns_many(db, source, since or now - _RECENT, now)


def _check(
    node: Node, source: SourceKind, holdings: Sequence[OwnershipRow]
) -> Counter[OwnershipStatus | None]:
    """Ask, store the answers, and count each standing. None is "unknown"."""
    answers, asked_at = ask(node, source, [one.agent_id for one in holdings])
    with node.session.begin() as db:
        noted = statuses.note_answers(db, source, holdings, answers, asked_at, node.clock())
    return Counter(noted.values())


def advice(broken: SourceKind) -> str:
    return (
        f"The {broken.label} may be broken, so the agents that it disowns are paused, not ended."
        " Mend it, or run `authsrv sweep --force` if it is right."
    )


def end(node: Node, final_ids: Sequence[int], since: datetime) -> list[EndedConnection]:
    with node.session.begin() as db:
        ended = statuses.settle(db, final_ids, statuses.is_final(since), node.clock())
        notices.ownership_ended(node, db, ended)
    return ended


def note(
    node: Node,
    source: SourceKind,
    agent_ids: Sequence[str],
    answers: Mapping[str, Owners],
    asked_at: datetime,
) -> Sequence[int]:
    """Store the answers. Return the ownerships that are now paused and ready to be ended."""
    these, asked = Ownership.agent_id.in_(agent_ids), who_answers_for(source)
    with node.session.begin() as db:
        holdings = statuses.holdings(db, source, these)
        if asked is not source:  # a local agent may have moved while we asked
            holdings += statuses.holdings(db, asked, these)
        statuses.note_answers(db, source, holdings, answers, asked_at, node.clock())
        return statuses.disowned_ids(db, asked, these, statuses.is_final(asked_at))


def confirm(
    node: Node, source: SourceKind, agent_ids: Sequence[str]
) -> tuple[Mapping[str, Owners], datetime]:
    """Ask now, and end the access of earlier owners unless the source seems broken."""
    answers, asked_at = ask(node, source, agent_ids)
    final = note(node, source, agent_ids, answers, asked_at)
    if final and not seems_broken(node, who_answers_for(source)):
        end(node, final, asked_at)
    return answers, asked_at


def move_claimed(node: Node, agent_ids: Sequence[str]) -> None:
    """Move those of these agents that are local to the agents API, if it names an owner."""
    if (api := sources_of(node).agents_api) is None:
        return
    local = select(Agent.id).where(Agent.source == SourceKind.DATABASE)
    for at in range(0, len(agent_ids), size := api.batch_size):
        with node.session() as db:
            ids = db.scalars(local.where(Agent.id.in_(agent_ids[at : at + size]))).all()
        if ids:
            answers, _ = confirm(node, SourceKind.DATABASE, ids)
            if not all(key in answers or was_made_here(key) for key in ids):
                raise Unanswered(node, SourceKind.DATABASE)


def report_sale(node: Node, agent_id: str, resource_url: str) -> list[EndedConnection]:
    """Ask now and believe the answer, even "gone", since the operator vouches for a change."""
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
        notices.ownership_ended(node, db, ended)
        record(
            db,
            EventKind.AGENT_SALE_REPORTED,
            Actor.OPERATOR,
            now,
            agent_id=agent_id,
            resource=resource_url,
            ended=len(ended),
        )
    return ended


def _source_of(node: Node, agent_id: str) -> SourceKind | None:
    with node.session() as db:
        return db.scalar(select(Agent.source).where(Agent.id == agent_id))


class _Lane:
    """The threads and back-off timers for one group of agents."""

    def __init__(self, node: Node) -> None:
        self.pool = ThreadPoolExecutor(Rechecks.THREADS, "recheck")
        self.running: dict[str, Future[None]] = {}
        self.backoff = {kind: Backoff(node.clock, TRIES) for kind in SourceKind}


def validate_with_recheck(
    node: Node,
    db: Session,
    token: str,
    kinds: Collection[TokenKind],
    within: timedelta,
    resource_id: str | None = None,
) -> tuple[TokenContext | None, Validity]:
    """Validate a token. If its owner was not confirmed `within`, commit, ask, and look again."""

    def validate() -> tuple[TokenContext | None, Validity]:
        if (context := find_token(db, token)) is None:
            return None, Validity.INVALID
        return context, validate_token(
            context,
            kinds,
            resource_id or context.resource_id,
            node.clock(),
            confirmed_within=within,
            sources=sources_of(node),
        )

    context, validity = validate()
    if context and validity is Validity.UNCONFIRMED:
        db.commit()
        node.shared(Rechecks).wait(context.agent_id)
        return validate()
    return context, validity


class Rechecks:
    """One lookup for an agent however many requests wait on it, on threads of its own.

    Tool calls start these lookups, so they back off: for an agent that stays unconfirmed, and for
    all the agents of a source that fails. Agents that authsrv made go on without an answer, so they
    have a lane of their own, and never queue behind a source that hangs.
    """

    THREADS = 8
    MAX_WAITING = 64
    MAX_REMEMBERED = 10_000
    WAIT_SECONDS = 4  # seconds that a request waits; the lookup itself goes on
    BRIEFLY = 0.5  # seconds that the API gets to claim an agent that authsrv made
    DOUBT = 60  # seconds between samples, or each call of a paused agent would cost a whole sample

    def __init__(self, node: Node) -> None:
        self._node = node
        self._lock = threading.Lock()
        self._ours, self._theirs = _Lane(node), _Lane(node)
        self._doubt = {kind: Backoff(node.clock) for kind in SourceKind}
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
        with self._node.claim_calls if was_made_here(agent_id) else self._node.source_calls:
            wait([self.start(agent_id)], self.WAIT_SECONDS)

    def close(self) -> None:
        """Drop those not begun: behind a source that hangs, they would hold up the exit."""
        for lane in (self._ours, self._theirs):
            lane.pool.shutdown(wait=False, cancel_futures=True)

    def _lane(self, agent_id: str) -> _Lane:
        return self._ours if was_made_here(agent_id) else self._theirs

    def _run(self, agent_id: str) -> None:
        try:
            self._recheck(agent_id)
        except Exception:
            log.exception("An owner could not be rechecked")
        finally:
            with self._lock:
                del self._lane(agent_id).running[agent_id]

    def _recheck(self, agent_id: str) -> None:
        node, of_agent = self._node, self._agent_backoff(agent_id)
        if of_agent.seconds_left() or (source := _source_of(node, agent_id)) is None:
            return
        answers, asked_at = NO_REPLY, node.clock()
        optional = source is SourceKind.DATABASE and was_made_here(agent_id)
        if not (of_source := self._lane(agent_id).backoff[source]).seconds_left():
            if optional and (api := sources_of(node).agents_api):
                answers = api.claims([agent_id], self.BRIEFLY)
            else:
                answers, asked_at = ask(node, source, [agent_id])
            if answers is NO_REPLY:
                of_source.failed()
            else:
                of_source.succeeded()
        elif not optional:
            return
        final = note(node, source, [agent_id], answers, asked_at)
        if final and not self._doubted(who_answers_for(source)):
            end(node, final, asked_at)
        with node.session() as db:
            paused = statuses.is_paused(db, agent_id)
        if paused or agent_id not in answers:
            of_agent.failed()
        else:
            of_agent.succeeded()

    def _doubted(self, source: SourceKind) -> bool:
        if self._doubt[source].seconds_left():
            return True
        if broken := seems_broken(self._node, source):
            self._doubt[source].failed(self.DOUBT)
            log.error("%s", advice(source))
        return broken
