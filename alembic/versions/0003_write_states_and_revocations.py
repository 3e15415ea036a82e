"""States and attempts of writes, bulk revocations, used forms, and what a wrong clock needs"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _writes()
    _ownership()
    _forms()
    _uptime()
    _bulk_work()


def _writes() -> None:
    op.create_table(
        "write_attempts",
        sa.Column("id", sa.LargeBinary(), nullable=False),
        sa.Column("write_id", sa.Text(), nullable=True),
        sa.Column("continues_id", sa.LargeBinary(), nullable=True),
        sa.Column("shown_amount", sa.BigInteger(), nullable=True),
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


def _ownership() -> None:
    op.add_column("ownerships", sa.Column("gone_until", sa.DateTime(timezone=True)))


def _forms() -> None:
    op.add_column("connections", sa.Column("keys_expire_at", sa.DateTime(timezone=True)))
    op.create_table(
        "submissions",
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("attempt_id", sa.Text(), nullable=False),
        sa.Column("created_id", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_submissions"),
    )
    op.create_index("ix_submissions_expires_at", "submissions", ["expires_at"])


def _uptime() -> None:
    op.create_table(
        "uptimes",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_uptimes")),
    )


def _bulk_work() -> None:
    op.create_table(
        "revocations",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("ending", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text()),
        sa.Column("client_id", sa.Text()),
        sa.Column("resource_id", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="pk_revocations"),
        sqlite_autoincrement=True,
    )
    for table in ("connections", "browser_sessions", "known_browsers"):
        stamp = sa.Column("made_after_revocation", SERIAL, nullable=False, server_default="0")
        op.add_column(table, stamp)
    op.create_table(
        "erasures",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("last_event_id", SERIAL, nullable=False),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_erasures_user_id"),
        sa.PrimaryKeyConstraint("user_id", name="pk_erasures"),
    )
    op.create_table(
        "clock_readings",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("confirmed", sa.DateTime(timezone=True), nullable=False),
        sa.Column("unconfirmed", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_clock_readings"),
    )
    # Batches go through these in the order of their ids.
    for table, column in (("events", "user_id"), ("connections", "client_id")):
        op.create_index(f"ix_{table}_{column}_id", table, [column, "id"])
        op.drop_index(f"ix_{table}_{column}", table)
