"""Asking a source about many agents, no faster than it allows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from itertools import chain, islice
from time import sleep
from typing import Protocol, TypeVar

from authsrv.core.node import Node
from authsrv.domain.agents.freshness import who_answers_for
from authsrv.domain.agents.models import SourceKind
from authsrv.domain.ownership import recheck
from authsrv.domain.ownership.answers import NO_REPLY, Owners
from authsrv.domain.ownership.sources import sources_of

SILENCE = timedelta(minutes=1)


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
        answers, asked_at = recheck.ask(node, kind, [one.agent_id for one in batch], expected)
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
        if failures >= recheck.TRIES or node.clock() - heard_at > SILENCE:
            return
