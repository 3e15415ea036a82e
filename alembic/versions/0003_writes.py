"""Named states, attempts and running totals for writes"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "write_attempts",
        sa.Column("id", sa.LargeBinary(), nullable=False),
        sa.Column("write_id", sa.Text(), nullable=True),
        sa.Column("continues_id", sa.LargeBinary(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_write_attempts"),
    )
    op.create_index("ix_write_attempts_created_at", "write_attempts", ["created_at"])

    op.drop_index("ix_writes_agent_id_user_id_started_at", "writes")
    op.drop_index("ix_writes_connection_id", "writes")
    op.add_column("writes", sa.Column("attempt_id", sa.LargeBinary()))
    op.add_column("writes", sa.Column("running_total", sa.BigInteger()))
    op.add_column("writes", sa.Column("seen_ahead_at", sa.DateTime(timezone=True)))
    op.execute(
        """UPDATE writes SET outcome = CASE
            WHEN rejected_at IS NOT NULL THEN 'rejected'
            WHEN approved_at IS NOT NULL THEN 'approved'
            ELSE 'pending'
        END WHERE outcome IS NULL"""
    )
    op.execute(
        """UPDATE writes SET running_total = counted.total FROM (
            SELECT id, SUM(amount) OVER (PARTITION BY agent_id, user_id ORDER BY started_at, id)
                AS total
            FROM writes WHERE started_at IS NOT NULL AND outcome <> 'not_run' AND amount > 0
        ) AS counted WHERE counted.id = writes.id"""
    )
    with op.batch_alter_table("writes") as writes:
        writes.alter_column("outcome", new_column_name="state", nullable=False)

    ledger = "running_total IS NOT NULL"
    for name, columns, where in (
        ("ledger_by_time", ["agent_id", "user_id", "started_at", "running_total"], ledger),
        ("ledger_by_total", ["agent_id", "user_id", "running_total"], ledger),
        ("open", ["connection_id", "expires_at"], "started_at IS NULL"),
    ):
        only = sa.text(where)
        op.create_index(
            f"ix_writes_{name}", "writes", columns, sqlite_where=only, postgresql_where=only
        )
    op.create_index(
        "ix_writes_connection_id_fingerprint_started_at",
        "writes",
        ["connection_id", "fingerprint", "started_at"],
    )
