"""What the commands share: options, reading files, opening the node, and printing."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from decimal import Decimal
from typing import TextIO

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text
from sqlalchemy.orm import Session

from authsrv.core.database import OUTAGES, reason_for, statement_timeout
from authsrv.core.money import amount_text
from authsrv.core.node import Node
from authsrv.core.revocations import Revocation
from authsrv.core.settings import load_settings
from authsrv.core.text import counted
from authsrv.domain.admin.cleanup import count_covered, finish_revocation
from authsrv.domain.admin.delivery import send_own_messages
from authsrv.domain.admin.listings import Record
from authsrv.domain.resources.models import Confirm

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", is_flag=True, help="Do not ask before ending connections.")
confirm_option = click.option(
    "--confirm",
    type=click.Choice([*map(str, Confirm)]),
    default="site",
    show_default=True,
    help="How the keys' writes are confirmed.",
)
daily_limit_option = click.option(
    "--daily-limit", metavar="USD", help="For each agent. Needed unless --confirm is site."
)
TEXT_FILE = click.File(encoding="utf-8-sig")


def read_text(file: TextIO, *, megabytes: int = 1) -> str:
    """Read up to the limit and refuse more. A pipe has no size to check beforehand."""
    limit = megabytes * 1_000_000
    try:
        text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise click.ClickException(f"{file.name}: save this file as UTF-8") from None
    if len(text) > limit:
        raise click.ClickException(f"{file.name}: cannot read a file larger than {megabytes} MB")
    return text


def open_node(*, migrate: bool = False) -> Node:
    """Return a node that sends its own messages and closes when the command ends."""
    context = click.get_current_context()
    # A command may touch every row, and the operator can interrupt it, so it has no timeout.
    context.with_resource(statement_timeout(None))
    node = context.with_resource(closing(Node(load_settings(), migrate=migrate)))
    context.call_on_close(lambda: send_own_messages(node))
    return node


@contextmanager
def transaction() -> Iterator[tuple[Session, datetime]]:
    node = open_node()
    with node.session.begin() as db:
        yield db, node.clock()


def ask_before_ending(
    node: Node,
    rehearse: Callable[[Session, datetime], int],
    yes: bool,
    *,
    also: str | None = None,
) -> None:
    """On a terminal, say how many connections `rehearse` ends, undo it, and ask whether to go on.

    `also` names what else would be lost. Then a script is asked too, unless it says `--yes`.
    """
    if yes or not (also or sys.stdin.isatty()):
        return
    with node.session() as db:  # closing it rolls back, so no lock is held while we wait
        count = rehearse(db, node.clock())
    if count or also:
        ending = f"This ends {counted(count, 'connection')} for good"
        question = f"{ending}, and {also}. Go on?" if also else f"{ending}. Go on?"
        click.confirm(question, abort=True, err=True)


def run_revocation(
    summary: str,
    revoke: Callable[[Session, datetime], Revocation],
    yes: bool,
    *,
    also: str | None = None,
) -> None:
    """Commit the revocation, which ends access, and then record it on each connection."""
    node = open_node()
    ask_before_ending(node, lambda db, now: count_covered(db, revoke(db, now)), yes, also=also)
    with node.session() as db:
        revocation = revoke(db, node.clock())
        db.commit()
        try:
            print_ended(count_covered(db, revocation), summary)
            for _ in finish_revocation(node, db, revocation):
                pass
        except OUTAGES as error:
            click.echo(
                f"Access has ended. The database then failed ({reason_for(error)}), so the next"
                " pruning will record the rest.",
                err=True,
            )


def run_ending(summary: str, end: Callable[[Session, datetime], int], yes: bool) -> None:
    """Ask, and then commit a change that ends a few connections and returns their number."""
    node = open_node()
    ask_before_ending(node, end, yes)
    with node.session.begin() as db:
        count = end(db, node.clock())
    print_ended(count, summary)


def progress_bar(*, disable: bool = False) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=disable)


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=_plain)


def print_records(records: Sequence[Record], as_json: bool, none: str) -> None:
    if as_json:
        click.echo(to_json(records, 2))
    elif not records:
        click.echo(none)
    else:
        table = Table(*records[0], box=None, pad_edge=False)
        for record in records:
            table.add_row(*(Text(_cell(value)) for value in record.values()))
        Console(width=1000).print(table)  # an id that is cut or folded cannot be copied


def print_ended(count: int, summary: str) -> None:
    click.echo(f"{summary} Ended {counted(count, 'connection')}.")


def _plain(value: object) -> str:
    if isinstance(value, Decimal):
        return amount_text(value)
    return value.isoformat(timespec="seconds") if isinstance(value, datetime) else str(value)


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_cell, value))
    return "" if value is None else _plain(value)
