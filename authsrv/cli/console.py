"""What the commands share: opening the node, and printing records."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from decimal import Decimal

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text
from sqlalchemy.orm import Session

from authsrv.core.database import statement_timeout
from authsrv.core.money import amount_text
from authsrv.core.node import Node
from authsrv.core.settings import load_settings

Record = Mapping[str, object]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def open_node(*, migrate: bool = False) -> Node:
    """Open until the command ends, by which time its mail is sent."""
    context = click.get_current_context()
    context.with_resource(
        statement_timeout(None)
    )  # a command may touch every row, and can be interrupted
    return context.with_resource(closing(Node(load_settings(), migrate=migrate)))


@contextmanager
def transaction() -> Iterator[tuple[Session, datetime]]:
    node = open_node()
    with node.session.begin() as db:
        yield db, node.clock()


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


def print_ended(ended: Sequence[object], did: str) -> None:
    click.echo(f"{did} Ended {count_connections(ended)}.")


def count_connections(ended: Sequence[object]) -> str:
    return f"{len(ended)} connection{'' if len(ended) == 1 else 's'}"


def _plain(value: object) -> str:
    if isinstance(value, Decimal):
        return amount_text(value)
    return value.isoformat(timespec="seconds") if isinstance(value, datetime) else str(value)


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_cell, value))
    return "" if value is None else _plain(value)
