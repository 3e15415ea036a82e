"""Asking a source about many agents, no faster than it allows."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from itertools import chain, islice
from time import sleep
from typing import NamedTuple

from authsrv.agents.freshness import who_answers_for
from authsrv.agents.models import SourceKind
from authsrv.agents.sources import NO_REPLY, Owners
from authsrv.lifecycle.ownership import Holding
from authsrv.services import recheck
from authsrv.services.node import Node

SILENCE = timedelta(minutes=1)


class Asked(NamedTuple):
    holdings: list[Holding]
    answers: Mapping[str, Owners]
    at: datetime


def ask_in_turn(node: Node, kind: SourceKind, holdings: Iterable[Holding]) -> Iterator[Asked]:
    """Yield each batch with its answers, and an empty batch for each second of waiting.

    Agents that a rate limit turned away keep their place, and are asked about in smaller batches.
    This stops early if the source fails several batches in a row, or is silent for a minute.
    """
    source = node.sources[who_answers_for(kind)]
    rest, size = iter(holdings), source.batch_size
    again: list[Holding] = []
    failures, waited, heard_at = 0, 0.0, node.clock()
    while batch := list(islice(chain(again, rest), size)):
        while seconds := source.throttle.seconds_left():
            if waited + seconds > SILENCE.total_seconds():
                return
            sleep(min(seconds, 1))
            waited += min(seconds, 1)
            yield Asked([], {}, node.clock())
        answers, asked_at = recheck.ask_about(node, kind, batch)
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
        yield Asked(batch, answers, asked_at)
        if failures >= recheck.TRIES or node.clock() - heard_at > SILENCE:
            return
