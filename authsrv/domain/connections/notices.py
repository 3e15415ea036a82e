"""Mail that tells a user what happened to their account.

A notice joins the transaction that it is about: it is sent after the commit or not at all, and
never makes a request wait or fail. Names that apps and users chose stay out of subjects.
"""

from collections.abc import Iterable

from sqlalchemy.orm import Session

from authsrv.core.events import operator_is_acting
from authsrv.core.node import Node
from authsrv.domain.accounts.step_up import Change
from authsrv.domain.accounts.users import Proof
from authsrv.domain.connections.limit_fields import Limits, differences, in_words, label
from authsrv.domain.connections.limits import MergedLimits, stored_limits
from authsrv.domain.connections.models import Connection, Credential, EndReason
from authsrv.domain.connections.revoke import EndedConnection
from authsrv.domain.outbox.notify import announce, mail

MORE_ACCESS = "A connection was given more access"


def about(
    node: Node, db: Session, connection: Connection, subject: str, changes: Iterable[str] = ()
) -> None:
    """Describe a connection to its owner under this subject, with a link to revoke it."""
    lines = [
        f"{subject}.",
        "",
        f'Name: "{connection.label}"' + (f", from {connection.site}" if connection.site else ""),
        f'Agent: "{connection.agent.name}"',
        f"Access: {connection.access}",
        f"Server: {connection.resource.url}",
        *changes,
        "",
        "Review or revoke it:",
        node.url(path := f"/connections/{connection.id}"),
    ]
    _warn(node, db, connection.user_id, subject, "\n".join(lines), path)


def connected(
    node: Node, db: Session, connection: Connection, before: Limits | None = None
) -> None:
    """Notify the user of a new connection, listing the limits that differ from `before`."""
    subject = {
        Credential.APP: "An app was connected to your agent",
        Credential.KEY: "A key was made for your agent",
        Credential.BOOTSTRAP: "A bootstrap token was made for your agent",
    }[connection.credential]
    about(node, db, connection, subject, _changes(db, connection, before) if before else ())


def limits_changed(node: Node, db: Session, connection: Connection, merged: MergedLimits) -> None:
    """Notify the user if a limit was loosened or the daily limit, which apps share, changed."""
    if merged.loosened or merged.before.daily != merged.limits.daily:
        subject = MORE_ACCESS if merged.loosened else "Your agent's daily limit was changed"
        about(node, db, connection, subject, _changes(db, connection, merged.before))


def daily_limit_changed(node: Node, db: Session, user_id: str, agent: str, change: Change) -> None:
    subject = "Your agent's daily limit was changed"
    body = f'{subject}.\n\nAgent: "{agent}"\n{change.label}: {change.after} (was {change.before})'
    _warn(node, db, user_id, subject, body, "/agents")


def linked(node: Node, db: Session, user_id: str, proof: Proof) -> None:
    kind = proof.identity.partition(":")[0]
    method = f"{node.settings.service_name} account" if kind == "external" else kind.capitalize()
    body = f"This can now be used to sign in to your account:\n\n{method}: {proof.shown_as}"
    _warn(node, db, user_id, "A sign-in method was linked", body, "/account", is_urgent=True)


def ownership_ended(node: Node, db: Session, ended: Iterable[EndedConnection]) -> None:
    for one in {(one.user_id, one.agent_id): one for one in ended}.values():
        change = "no longer exists" if one.end_reason is EndReason.AGENT_GONE else "has a new owner"
        body = (
            f'Your agent "{one.agent_name}" {change}, so the apps and keys that you had connected'
            f" to it have lost their access.\n\nSee which:\n{node.url('/connections')}\n"
        )
        mail(node, db, one.user_id, f"Your agent {change}", body)


def transferred(node: Node, db: Session, user_id: str, agent: str) -> None:
    """Tell an agent's old owner of a transfer, even with no connection: it may hold funds."""
    service = node.settings.service_name
    body = (
        f'{service} has given your agent "{agent}" to another account. Any apps and keys that you'
        f" had connected to it have lost their access:\n{node.url('/connections')}\n\n"
        f"If you did not ask for this, contact {service}'s support at once.\n"
    )
    announce(node, db, user_id, "Your agent has a new owner", body, "/connections")


def _changes(db: Session, connection: Connection, before: Limits) -> list[str]:
    """Return a line for each limit that is no longer as it was."""
    after, resource = stored_limits(db, connection), connection.resource
    return [
        f"{label(name, resource)}: {in_words(after, name)} (was {in_words(before, name)})"
        for name in differences(before, after)
    ]


def _warn(
    node: Node,
    db: Session,
    user_id: str,
    subject: str,
    body: str,
    path: str,
    *,
    is_urgent: bool = False,
) -> None:
    """Mail a change with how to object. If the operator made it, also send a push message."""
    doubt = "If this was not you"
    if operator_is_acting():
        doubt = f"This was done by {node.settings.service_name}. If you did not ask for it"
    body += f"\n\n{doubt}, secure your account:\n{node.url('/account/secure')}\n"
    if is_urgent or operator_is_acting():
        announce(node, db, user_id, subject, body, path, even_signed_out=is_urgent)
    else:
        mail(node, db, user_id, subject, body)
