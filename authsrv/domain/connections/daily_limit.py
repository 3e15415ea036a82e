"""Changing an agent's daily limit on its own, under the rule in `limits.py`."""

from sqlalchemy.orm import Session

from authsrv.core.events import Actor, EventKind, record
from authsrv.core.money import amount_text
from authsrv.core.node import Node
from authsrv.domain.accounts.step_up import Action, Assurance, Change, Need, require
from authsrv.domain.agents.agents import lock_ownership
from authsrv.domain.connections import notices
from authsrv.domain.connections.limit_fields import LimitFields, Limits, in_words, label
from authsrv.domain.connections.limits import (
    MergedLimits,
    apply_daily_limit,
    check_no_conflict,
    merge_limits,
)


def change_daily_limit(
    node: Node,
    db: Session,
    user_id: str,
    agent_id: str,
    typed: LimitFields,
    seen: LimitFields,
    assurance: Assurance,
) -> MergedLimits:
    """Change the limit and notify the owner. `seen` holds the limit that the form showed."""
    ownership, now = lock_ownership(db, user_id, agent_id), node.clock()
    current = Limits(daily=ownership.daily_limit)
    merged = merge_limits(current, Limits(daily=typed.over(current).daily), seen)
    check_no_conflict(merged, None)
    if merged.limits == current:
        return merged
    apply_daily_limit(db, ownership, merged.limits.daily, now)
    name = ownership.agent.name
    after, before = in_words(merged.limits, "daily"), in_words(current, "daily")
    change = Change(label("daily", None), after, before)
    if merged.loosened:
        action = Action("Raise the daily limit", (Change("Agent", name), change))
        require(db, user_id, assurance, Need.TRADING, action)
    amount = amount_text(merged.limits.daily)
    about = {"user_id": user_id, "agent_id": agent_id, "daily_limit_usd": amount}
    record(db, EventKind.AGENT_LIMITED, Actor.USER, now, **about)
    notices.daily_limit_changed(node, db, user_id, name, change)
    return merged
