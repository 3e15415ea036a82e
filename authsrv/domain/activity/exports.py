"""Writing a user's activity as CSV, a batch at a time.

Each batch is read in a session of its own, so no transaction is open while the reader is slow.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from decimal import Decimal

from authsrv.core.db import batches
from authsrv.core.node import Node
from authsrv.core.rate_limits import RateLimit
from authsrv.core.text import amount_text
from authsrv.domain.activity.entries import ActivityEntry, State
from authsrv.domain.activity.timeline import (
    ActivityFilter,
    find_positions,
    former_agents,
    load_entries,
)
from authsrv.domain.agents.agents import ownerships_of

EXPORTS = RateLimit("downloads", 30, timedelta(hours=1))

_COLUMNS = (
    *("time_utc", "state", "summary", "amount_usd", "app", "agent", "detail"),
    *("approved_at_utc", "approved_by", "approved_on", "tool"),
    *("write_id", "connection_id", "agent_id", "counted_usd", "started_at_utc", "payee"),
)
# Where a spreadsheet may begin a cell: some split at semicolons and tabs, and ignore our quotes.
_CELL_START = re.compile(r"(?:^|(?<=[,;\t\r\n]))([^,;\t\r\n]*)")


def activity_csv(node: Node, which: ActivityFilter) -> Iterator[bytes]:
    """Yield the rows that the filter matches, newest first."""
    # Without the byte order mark, Excel reads UTF-8 as the local code page.
    yield "\ufeff".encode() + _csv([_COLUMNS])
    now, before = node.clock(), None
    while True:
        with node.session() as db:
            positions = find_positions(db, which, now, batches.SIZE, before=before)
            if not positions:
                return
            names = former_agents(db, which.user_id)
            names |= {one.agent_id: one.agent.name for one in ownerships_of(db, which.user_id)}
            entries = load_entries(db, which.user_id, positions, now)
            chunk = _csv(_cells(entry, names.get(entry.agent_id or "")) for entry in entries)
        before = positions[-1]
        yield chunk


def inert(text: str) -> str:
    """Put an apostrophe before anything that a spreadsheet could take for a formula."""
    return _CELL_START.sub(lambda cell: f"'{cell[1]}" if _is_formula(cell[1]) else cell[1], text)


def _is_formula(cell: str) -> bool:
    # NFKC turns the full-width signs, which some spreadsheets accept, into the plain ones.
    plain = unicodedata.normalize("NFKC", cell)
    visible = (c for c in plain if c.isprintable() and c not in ' "')
    return next(visible, "a") in "=+-@"


def _csv(rows: Iterable[Iterable[str | None]]) -> bytes:
    output = io.StringIO()
    csv.writer(output).writerows([inert(cell or "") for cell in row] for row in rows)
    return output.getvalue().encode(errors="replace")


def _cells(entry: ActivityEntry, agent_name: str | None) -> tuple[str | None, ...]:
    connection, write, approval = entry.connection, entry.write, entry.approval
    summary, detail = entry.summary, entry.remark
    if entry.state is State.ACCESS:
        summary = entry.steps[0].kind.replace(".", " ").capitalize()
        terms = {"by": entry.steps[0].actor, **entry.steps[0].detail}
        terms.pop("to", None)  # the next owner's id
        detail = "; ".join(f"{name}: {value}" for name, value in terms.items() if value is not None)
    return (
        _time(entry.at),
        entry.state,
        summary,
        amount_text(entry.amount),
        connection.label if connection else None,
        agent_name or (connection.agent_name if connection else None),
        detail,
        _time(approval.at) if approval else None,
        approval.by if approval else None,
        approval.detail.get("device") if approval else None,
        write.tool if write else entry.steps[0].detail.get("tool"),
        write.id if write else None,
        connection.id if connection else None,
        entry.agent_id,
        amount_text(write.counted if write else Decimal(0)),
        _time(write.started_at) if write and write.started_at else None,
        "\n".join(entry.payees),
    )


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
