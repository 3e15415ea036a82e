"""Ending everyone's connections in batches, and telling each owner what to replace."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core import batches
from authsrv.core.node import Node
from authsrv.core.revocations import Revocation
from authsrv.domain.connections.models import Connection, Credential, EndReason
from authsrv.domain.connections.revoke import covered_by, end_connections
from authsrv.domain.outbox.notify import mail

MOST_NAMED = 30


def end_and_notify(node: Node, db: Session, revocation: Revocation) -> Iterator[int]:
    """Commit each batch together with its mail, so that a crash neither loses nor repeats one."""
    covered = select(Connection).where(covered_by(revocation)).order_by(Connection.user_id)
    at, user_id = revocation.at, ""
    while found := batches.next_keys(db, covered.where(Connection.user_id >= user_id)):
        user_id = found[-1].user_id
        if len(found) == batches.SIZE:  # the last owner may have more, and should get one mail
            found = [one for one in found if one.user_id != user_id] or found
        with batches.batch(db):
            these = Connection.id.in_([one.id for one in found])
            ended = end_connections(db, EndReason(revocation.ending), at, these)
            ended_here = {one.connection_id for one in ended}
            lost = (
                one
                for one in found
                if one.id in ended_here
                and one.credential is not Credential.BOOTSTRAP
                and (one.expires_at is None or one.expires_at > at)
            )
            for owner_id, theirs in groupby(lost, lambda one: one.user_id):
                mail(node, db, owner_id, "Replace your apps and keys", _body(node, list(theirs)))
        yield len(found)


def _body(node: Node, lost: Sequence[Connection]) -> str:
    lines = sorted(map(_instruction, lost))[:MOST_NAMED]
    if more := len(lost) - len(lines):
        lines.append(f"And {more} more.")
    return "\n".join(
        [
            f"{node.settings.service_name} had to end everyone's connections, so these have stopped"
            " working. Your account and your agents are kept.",
            "",
            *(f"- {line}" for line in lines),
            "",
            "Sign in to see them, check your limits and make new keys:",
            node.url("/connections"),
            "",
        ]
    )


def _instruction(lost: Connection) -> str:
    where = f'for "{lost.agent.name}" at {lost.resource.url}'
    if lost.credential is Credential.APP:
        return f'Connect this app again: "{lost.label}", from {lost.site}, {where}'
    hint = f" ending in {lost.hint}," if lost.hint else ""
    return f'Make a new key in place of "{lost.label}",{hint} {where}'
