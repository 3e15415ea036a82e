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
    """Return the source to ask. For a local agent it is the agents API, which may take it over."""
    return SourceKind.API if source is SourceKind.DATABASE else source


def is_confirmed(
    source: SourceKind,
    status: OwnershipStatus,
    answered_at: datetime | None,
    now: datetime,
    within: timedelta,
    sources: Container[SourceKind],
) -> bool:
    """Return whether the owner was confirmed recently enough to skip asking the source again."""
    if who_answers_for(source) not in sources:
        return source is SourceKind.DATABASE
    return (
        status is OwnershipStatus.OWNER
        and answered_at is not None
        and -CLOCK_SKEW <= now - answered_at < within
    )


def why_unconfirmed(
    source: SourceKind, status: OwnershipStatus | None, sources: Container[SourceKind]
) -> str:
    """Explain, for the log, why an agent's owner could not be confirmed."""
    asked = who_answers_for(source)
    if asked not in sources:
        return f"the agent belongs to the {asked.label}, which is not in this node's settings"
    if status is not OwnershipStatus.OWNER:
        return f"the agent is paused, as the last answer of the {asked.label} was: {status}"
    return f"the {asked.label} has not answered for the agent within the hour"


def is_unset(stamp: InstrumentedAttribute[datetime | None], now: datetime) -> ColumnElement[bool]:
    """Match a timestamp that is null or is in the future, where only a wrong clock could put it."""
    return stamp.is_(None) | (stamp > now + CLOCK_SKEW)


def answered_before(
    asked_at: datetime | ColumnElement[datetime], now: datetime
) -> ColumnElement[bool]:
    """Match ownerships whose stored answer is no newer than `asked_at`, and so may be replaced."""
    return (Ownership.answered_at <= asked_at) | is_unset(Ownership.answered_at, now)
