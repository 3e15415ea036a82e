"""Tying events to the write that they are a step of, and indexes for a user's activity"""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("events", sa.Column("step_of", sa.Text()))
    events = sa.table(
        "events", sa.column("kind"), sa.column("detail", sa.JSON), sa.column("step_of")
    )
    steps = events.update().where(events.c.kind.like("write.%"), events.c.kind != "write.refused")
    op.execute(steps.values(step_of=events.c.detail["write_id"].as_string()))

    _partial_index("ix_events_steps", "events", ["step_of"], "step_of IS NOT NULL")
    op.create_index("ix_writes_origin_id", "writes", ["origin_id"])
    columns = ["user_id", "agent_id", "created_at"]
    op.create_index("ix_connections_user_id_agent_id_created_at", "connections", columns)
    for name, within in (("user", []), ("agent", ["agent_id"]), ("connection", ["connection_id"])):
        columns = ["user_id", *within, "kind", "at", "id"]
        _partial_index(f"ix_events_activity_of_{name}", "events", columns, "step_of IS NULL")
        columns = ["user_id", *within, "state", "created_at", "id"]
        op.create_index(f"ix_writes_activity_of_{name}", "writes", columns)
        _partial_index(
            f"ix_writes_refused_activity_of_{name}", "writes", columns, "refusal IS NOT NULL"
        )


def _partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    only = sa.text(where)
    op.create_index(name, table, columns, sqlite_where=only, postgresql_where=only)
