"""How long a source's answer counts, and which of two answers is the newer."""

from collections.abc import Container
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement
from sqlalchemy.orm import InstrumentedAttribute

from authsrv.core.clock import CLOCK_SKEW
from authsrv.core.node import Node
from authsrv.domain.agents.models import Ownership, OwnershipStatus, SourceKind


def configured_sources(node: Node) -> Container[SourceKind]:
    named = {
        SourceKind.API: node.settings.agents_url,
        SourceKind.REGISTRY: node.settings.agent_registry,
    }
    return {kind for kind, setting in named.items() if setting}


def who_answers_for(source: SourceKind) -> SourceKind:
    """The agents API is asked about local agents too, since they move to it once it knows them."""
    return SourceKind.API if source is SourceKind.DATABASE else source


def is_confirmed(
    source: SourceKind,
    standing: OwnershipStatus,
    answered_at: datetime | None,
    now: datetime,
    within: timedelta,
    sources: Container[SourceKind],
) -> bool:
    """Whether an ownership holds without asking again, on a node that has these sources."""
    if who_answers_for(source) not in sources:
        return source is SourceKind.DATABASE
    return (
        standing is OwnershipStatus.OWNER
        and answered_at is not None
        and -CLOCK_SKEW <= now - answered_at < within
    )


def why_unconfirmed(
    source: SourceKind, standing: OwnershipStatus | None, sources: Container[SourceKind]
) -> str:
    """The private cause of a 503, for the log."""
    asked = who_answers_for(source)
    if asked not in sources:
        return f"the agent belongs to the {asked.label}, which is not in this node's settings"
    if standing is not OwnershipStatus.OWNER:
        return f"the agent is paused, as the last answer of the {asked.label} was: {standing}"
    return f"the {asked.label} has not answered for the agent within the hour"


def is_unset(stamp: InstrumentedAttribute[datetime | None], now: datetime) -> ColumnElement[bool]:
    """A time in the future was written by a wrong clock, and counts as no time at all."""
    return stamp.is_(None) | (stamp > now + CLOCK_SKEW)


def answered_before(asked_at: datetime, now: datetime) -> ColumnElement[bool]:
    """Select the ownerships whose stored answer gives way to one that was asked for then."""
    return (Ownership.answered_at <= asked_at) | is_unset(Ownership.answered_at, now)
