"""The question put to a source of ownership outside our database, and its answers."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Protocol

from authsrv.core.backoff import Throttle


@dataclass(frozen=True)
class Owners:
    """The identities that own an agent."""

    current: frozenset[str]
    # Owned it so recently that the change may yet be undone, as at the head of a chain.
    # Their access is paused, not ended.
    outgoing: frozenset[str] = frozenset()
    # On a chain: the head that was read, and the newest block that will not be undone.
    block: int = field(default=0, compare=False)
    final_block: int = field(default=0, compare=False)


GONE = Owners(frozenset())
# What a source that failed as a whole gives. It is empty, so every id is unknown.
NO_REPLY: Mapping[str, Owners] = MappingProxyType({})


@dataclass(frozen=True)
class AgentListing:
    """An agent as its source knows it."""

    id: str
    name: str


class Source(Protocol):
    batch_size: int
    throttle: Throttle

    def owners(self, ids: Sequence[str], expected: Container[str] = ()) -> Mapping[str, Owners]:
        """Answer within seconds and never raise: an id that is left out is "unknown".

        `expected` identities are known to be well spelled. Parsing is most of a sweep's work.
        """
        ...
