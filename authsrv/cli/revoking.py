"""Running a command that may end a great many connections."""

from collections.abc import Callable
from datetime import datetime

import click
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.cli.console import open_node, print_ended
from authsrv.core.database import OUTAGES, reason_for
from authsrv.core.revocations import Revocation
from authsrv.domain.admin.cleanup import finish_revocation
from authsrv.domain.connections.revoke import covered_by


def run_revocation(did: str, revoke: Callable[[Session, datetime], Revocation]) -> None:
    """Commit the revocation, which ends access, and then record it on each connection."""
    node = open_node()
    with node.session() as db:
        revocation = revoke(db, node.clock())
        db.commit()
        try:
            count = db.execute(select(func.count()).where(covered_by(revocation))).scalar_one()
            print_ended(range(count), did)
            for _ in finish_revocation(db, revocation):
                pass
        except OUTAGES as error:
            click.echo(
                f"Access has ended. The database then failed ({reason_for(error)}), so the next"
                " pruning will record the rest.",
                err=True,
            )
