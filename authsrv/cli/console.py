"""What the commands share: options, reading files, opening the node, and printing."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from typing import TextIO, cast

import click
from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.clock import system_clock
from authsrv.core.db.engine import OUTAGES, reason_for, statement_timeout
from authsrv.core.environment import SettingsError
from authsrv.core.errors import RequestError
from authsrv.core.events import as_operator
from authsrv.core.node import Node
from authsrv.core.revocations import Revocation
from authsrv.core.settings import load_settings
from authsrv.core.text import counted
from authsrv.domain.connections.limit_fields import InvalidLimits, LimitFields, parse_limits
from authsrv.domain.connections.models import Connection, live
from authsrv.domain.delivery import courier
from authsrv.domain.outbox.queue import Doorbell
from authsrv.domain.resources.models import Confirm
from authsrv.domain.upkeep import count_covered, finish_revocation

json_option = click.option(  # `wants_json` reads it, so that commands need not pass it on
    "--json",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, given: context.meta.update(json=given),
    help="Print JSON.",
)
yes_option = click.option("--yes", is_flag=True, help="Do not ask before ending connections.")
CONFIRM_MODES = click.Choice([mode.value for mode in Confirm])
confirm_option = click.option(
    "--confirm",
    type=CONFIRM_MODES,
    default="site",
    show_default=True,
    help="How the keys' writes are confirmed.",
)
daily_limit_option = click.option(
    "--daily-limit",
    metavar="USD",
    help="The most that each agent may spend in a day. Needed unless --confirm is site.",
)
monthly_limit_option = click.option(
    "--monthly-limit", metavar="USD", help="The most that each agent may spend in 30 days."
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


def read_limits(typed: Mapping[str, str | None]) -> LimitFields:
    """Parse limits, and refuse a blank one: it may be a script's unset variable."""
    for name, text in typed.items():
        if text is not None and not text.strip():
            option = name.replace("_", "-")
            raise click.UsageError(f"--{option} is blank. Give an amount, such as 250.")
    return parse_limits(typed)


def node(*, migrate: bool = False) -> Node:
    """Return the command's node. When the command ends, it sends its own messages and closes.

    A program that runs a command may pass it a clock, as the context's `obj`.
    """
    context = click.get_current_context()
    if "node" not in context.meta:
        # A command may touch every row, and the operator can interrupt it, so it has no timeout.
        context.with_resource(statement_timeout(None))
        context.with_resource(as_operator())
        opened = Node(load_settings(), context.obj or system_clock, migrate=migrate)
        context.meta["node"] = context.with_resource(closing(opened))
        context.call_on_close(lambda: _send_own_messages(opened))
    return cast("Node", context.meta["node"])


def _send_own_messages(opened: Node) -> None:
    """Try what a command has queued, since no server may be running. A server retries the rest."""
    if lanes := opened.shared(Doorbell).lanes:
        courier(opened).flush(lanes)


def db() -> Session:
    """Return the command's session. `done` and `show` commit it, or else it is rolled back."""
    context = click.get_current_context()
    if "db" not in context.meta:
        context.meta["db"] = context.with_resource(node().session())
    return cast("Session", context.meta["db"])


def now() -> datetime:
    return node().clock()


def done(*lines: str) -> None:
    """Commit, and only then say so."""
    db().commit()
    click.echo("\n".join(lines))


def explain(error: Exception) -> str | None:
    """Return what to tell the operator, or None if the error is a bug."""
    if isinstance(error, InvalidLimits):
        faults = (f"--{name.replace('_', '-')}: {text}" for name, text in error.errors.items())
        return " ".join(faults)
    if isinstance(error, RequestError | SettingsError):
        return str(error)
    if isinstance(error, (DBAPIError, *OUTAGES)):
        return f"AUTHSRV_DATABASE_URL: {reason_for(error)}"
    return None


def should_ask(yes: bool) -> bool:
    return not yes and sys.stdin.isatty()


def confirm(question: str) -> None:
    """Stop the command unless the operator agrees."""
    db().rollback()  # so that no transaction is open while they think
    click.confirm(question, abort=True, err=True)


def count_connections(*which: ColumnElement[bool]) -> int:
    query = select(func.count(Connection.id)).where(live(now()), *which)
    return db().execute(query).scalar_one()


def ask_before_ending(yes: bool, *which: ColumnElement[bool]) -> None:
    """On a terminal, say how many live connections match, and ask whether to end them."""
    if should_ask(yes):
        confirm_ending(count_connections(*which))


def confirm_ending(count: int, also: str = "") -> None:
    """Ask whether to end that many connections. `also` says what else would be lost."""
    if count or also:
        ends = f"This ends {counted(count, 'connection')} for good"
        confirm(f"{ends}, and {also}. Go on?" if also else f"{ends}. Go on?")


def end_in_bulk(summary: str, revocation: Revocation) -> None:
    """Commit a revocation, say what it has ended, and then record it on each connection."""
    db().commit()
    try:
        print_ended(count_covered(db(), revocation), summary)
        for _ in finish_revocation(node(), db(), revocation):
            pass
    except OUTAGES as error:
        click.echo(
            f"Access has ended. The database then failed ({reason_for(error)}), so the next"
            " pruning will record the rest.",
            err=True,
        )


def progress_bar(*, disable: bool = False) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=disable)


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=_plain)


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("json"))


def show(result: object, *lines: str) -> None:
    """Commit. Print the result with `--json`, and otherwise the lines."""
    done(to_json(result, 2) if wants_json() else "\n".join(lines))


def print_records(records: Sequence[Mapping[str, object]], none: str = "") -> None:
    if wants_json() or not records:
        show(records, none)
    else:
        rows = [[_cell(value) for value in record.values()] for record in records]
        header, *lines = _aligned([list(records[0]), *rows])
        click.secho(header, bold=True)
        click.echo("\n".join(lines))


def columns(records: Iterable[Body], id_as: str, *names: str) -> list[dict[str, object]]:
    """Pick the fields of the admin API's records that a command lists, the id first."""
    rows = map(dict, records)
    return [{id_as: row["id"], **{name: row[name] for name in names}} for row in rows]


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Pad cells into columns. None is cut or folded, since an id could not then be copied."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        yield "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in cells).rstrip()


def print_ended(count: int, summary: str) -> None:
    done(f"{summary} Ended {counted(count, 'connection')}.")


def _plain(value: object) -> str:
    return value.isoformat(timespec="seconds") if isinstance(value, datetime) else str(value)


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_cell, value))
    return "" if value is None else _plain(value)
