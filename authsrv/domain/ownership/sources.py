"""The outside sources that a node's settings name, and asking them no faster than they allow."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import chain, islice
from time import sleep
from typing import Protocol, TypeVar

from sqlalchemy.orm import Session

from authsrv.core.errors import NotFound, RequestError, Unavailable
from authsrv.core.node import Node
from authsrv.core.outbound.resilience import Bulkhead
from authsrv.domain.agents.agents import (
    NO_REPLY,
    AgentListing,
    Owners,
    check_unreserved,
    is_registry_id,
)
from authsrv.domain.agents.models import SourceKind, who_answers_for
from authsrv.domain.ownership.agents_api import AgentsApi
from authsrv.domain.ownership.erc721 import Erc721Registry

TRIES = 3  # failures in a row after which a source is left alone
SILENCE = timedelta(minutes=1)


class Sources(dict[SourceKind, AgentsApi | Erc721Registry]):
    agents_api: AgentsApi | None = None
    registry: Erc721Registry | None = None

    def __init__(self, node: Node) -> None:
        url, token = node.settings.agents_url, node.settings.agents_token
        if url and token:
            self[SourceKind.API] = self.agents_api = AgentsApi(url, token, node.clock)
        if name := node.settings.agent_registry:
            self[SourceKind.REGISTRY] = self.registry = Erc721Registry(name, node.chains)


def sources_of(node: Node) -> Sources:
    return node.shared(Sources)


def registry_listing(node: Node, agent_id: str) -> AgentListing:
    """Return a registry's agent under the id and the name that are stored for it."""
    if (registry := sources_of(node).registry) is None:
        raise NotFound("This id is a registry's, and AUTHSRV_AGENT_REGISTRY is not set.")
    return registry.listing(agent_id)


def source_of_new(node: Node, agent_id: str) -> SourceKind:
    check_unreserved(agent_id)
    if is_registry_id(agent_id):
        return SourceKind.REGISTRY
    if sources_of(node).agents_api:
        return SourceKind.API
    # If a registry's agent were created as a local one, it would keep its keys after a sale.
    if (registry := sources_of(node).registry) and agent_id.lstrip("#").isdecimal():
        raise RequestError(f"Write a registry's agent in full, as {registry.name}:<number>.")
    return SourceKind.DATABASE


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


def calling_source(node: Node, db: Session) -> Bulkhead:
    """Commit, so that no transaction waits for the source, and return the limit on such calls."""
    db.commit()
    return node.source_calls


def ask(
    node: Node, source: SourceKind, agent_ids: Sequence[str], expected: Container[str] = ()
) -> tuple[Mapping[str, Owners], datetime]:
    """Ask the source who owns these agents. Return its answers and the time of asking.

    This never raises: an agent whose owner is unknown is left out. Identities in `expected` are
    already canonical, and not parsing them saves most of a sweep's work.
    """
    asked_at, ids = node.clock(), list(dict.fromkeys(agent_ids))
    if source is SourceKind.DATABASE and (api := sources_of(node).agents_api):
        return api.claims(ids), asked_at
    known = sources_of(node).get(source)
    return known.owners(ids, expected) if known else NO_REPLY, asked_at


class AboutAgent(Protocol):
    @property
    def agent_id(self) -> str: ...


Item = TypeVar("Item", bound=AboutAgent)


def ask_in_batches(
    node: Node, kind: SourceKind, items: Iterable[Item], owner_of: Callable[[Item], str | None]
) -> Iterator[tuple[list[Item], Mapping[str, Owners], datetime]]:
    """Yield each batch with its answers and the time of asking. While waiting, yield empty ones.

    Agents that a rate limit turned away keep their place, and are asked about in smaller batches.
    This stops early if the source fails several batches in a row, or is silent for a minute.
    """
    source = sources_of(node)[who_answers_for(kind)]
    rest, size = iter(items), source.batch_size
    again: list[Item] = []
    failures, waited, heard_at = 0, 0.0, node.clock()
    while batch := list(islice(chain(again, rest), size)):
        while seconds := source.throttle.seconds_left():
            if waited + seconds > SILENCE.total_seconds():
                return
            sleep(min(seconds, 1))
            waited += min(seconds, 1)
            yield [], {}, node.clock()
        expected = {owner for one in batch if (owner := owner_of(one))}
        answers, asked_at = ask(node, kind, [one.agent_id for one in batch], expected)
        again = again[size:]
        if answers:
            waited, heard_at = 0, node.clock()
        if source.throttle.seconds_left():
            again = [one for one in batch if one.agent_id not in answers] + again
            size = max(len(batch) // 2, 1)
            batch = [one for one in batch if one.agent_id in answers]
        else:
            size = min(size + 1, source.batch_size)
            failures = failures + 1 if answers is NO_REPLY else 0
        yield batch, answers, asked_at
        if failures >= TRIES or node.clock() - heard_at > SILENCE:
            return
