"""Write states, bulk revocations, passkeys, the outbox, pauses, the admin API and activity"""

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
    _passkeys()
    _outbox()
    _waiting()
    _portal()
    _login()
    _admin_api()
    _operations()
    _activity()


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


def _passkeys() -> None:
    """Passkeys, their recovery, and forms that wait for their sender to confirm who they are."""
    op.add_column("browser_sessions", sa.Column("passkey_id", sa.Text()))

    op.create_table(
        "passkeys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("credential_id", sa.LargeBinary(), nullable=False),
        sa.Column("public_key", sa.LargeBinary(), nullable=False),
        sa.Column("sign_count", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("enrolled_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("last_used_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_passkeys_user_id"),
        sa.PrimaryKeyConstraint("id", name="pk_passkeys"),
        sa.UniqueConstraint("credential_id", name="uq_passkeys_credential_id"),
    )
    op.create_index("ix_passkeys_user_id", "passkeys", ["user_id"])

    op.create_table(
        "recoveries",
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_recoveries_user_id"),
        sa.PrimaryKeyConstraint("user_id", name="pk_recoveries"),
    )
    op.create_index("ix_recoveries_due_at", "recoveries", ["due_at"])

    op.create_table(
        "steps",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("browser", sa.LargeBinary(), nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("page", sa.Text(), nullable=False),
        sa.Column("form", sa.JSON(), nullable=False),
        sa.Column("action", sa.JSON(), nullable=False),
        sa.Column("missing", sa.String(32), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("sent_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_steps"),
    )
    op.create_index("ix_steps_user_id", "steps", ["user_id"])
    op.create_index("ix_steps_expires_at", "steps", ["expires_at"])


def _outbox() -> None:
    """The outbox, push subscriptions and webhooks."""
    op.create_table(
        "outbox",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("kind", sa.String(32), nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("recipient", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=True),
        sa.Column("payload", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_outbox"),
    )
    op.create_index("ix_outbox_lane_due_at", "outbox", ["lane", "due_at"])
    op.create_index("ix_outbox_user_id", "outbox", ["user_id"])
    op.create_index("ix_outbox_created_at", "outbox", ["created_at"])

    op.create_table(
        "push_subscriptions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("browser", sa.LargeBinary(), nullable=False),
        sa.Column("session_id", sa.Text(), nullable=False),
        sa.Column("renewed_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("endpoint", sa.Text(), nullable=False),
        sa.Column("public_key", sa.LargeBinary(), nullable=False),
        sa.Column("auth_secret", sa.LargeBinary(), nullable=False),
        sa.Column("notified_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("id", name="pk_push_subscriptions"),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_push_subscriptions_user_id"),
        sa.UniqueConstraint("user_id", "browser", name="uq_push_subscriptions_user_id_browser"),
    )

    op.create_table(
        "webhooks",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("kinds", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("salt", sa.Text(), nullable=False),
        sa.Column("secret_digest", sa.LargeBinary(), nullable=False),
        sa.Column("last_event_id", SERIAL, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
        sa.UniqueConstraint("url", name="uq_webhooks_url"),
    )


def _waiting() -> None:
    """Asking only above an amount, and what a request's page says about limits."""
    op.add_column("connections", sa.Column("ask_above", sa.BigInteger()))
    op.add_column("writes", sa.Column("exit", sa.Boolean()))
    op.add_column("writes", sa.Column("refusal", sa.Text()))


def _portal() -> None:
    """Pausing an agent's trading, and the device that approved a connection."""
    op.add_column("connections", sa.Column("device", sa.Text()))
    counted = ["user_id", "ended_at", "agent_id", "scope", "resource_id"]
    counted += ["expires_at", "made_after_revocation", "client_id"]
    op.create_index("ix_connections_counts", "connections", counted)
    op.create_table(
        "pauses",
        sa.Column("agent_id", sa.Text(), nullable=False),
        sa.Column("user_id", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("agent_id", "user_id", name="pk_pauses"),
        sa.ForeignKeyConstraint(["agent_id"], ["agents.id"], name="fk_pauses_agent_id"),
        sa.ForeignKeyConstraint(["user_id"], ["users.id"], name="fk_pauses_user_id"),
    )


def _login() -> None:
    """The operator's own login: when a person last authenticated, and their address for notices."""
    op.add_column("identities", sa.Column("notice_address", sa.Text()))
    op.add_column("browser_sessions", sa.Column("authenticated_at", sa.DateTime(timezone=True)))
    op.execute("UPDATE browser_sessions SET authenticated_at = signed_in_at")


def _admin_api() -> None:
    """Admin tokens, and the token that made each change."""
    op.create_table(
        "admin_tokens",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("access", sa.String(32), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("last_used_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("revoked_at", sa.DateTime(timezone=True), nullable=True),
        sa.PrimaryKeyConstraint("name", name="pk_admin_tokens"),
        sa.UniqueConstraint("digest", name="uq_admin_tokens_digest"),
    )
    op.add_column("events", sa.Column("admin_token", sa.Text(), nullable=True))
    op.create_index("ix_connections_created_at_id", "connections", ["created_at", "id"])
    op.add_column("submissions", sa.Column("user_id", sa.Text(), nullable=True))
    op.create_index("ix_submissions_user_id", "submissions", ["user_id"])


def _operations() -> None:
    """The operator's pauses, and a resource's former URLs and secret."""
    op.create_table(
        "resource_pauses",
        sa.Column("resource_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("resource_id", name="pk_resource_pauses"),
    )
    op.add_column("resources", sa.Column("former_urls", sa.JSON(), nullable=True))
    op.add_column("resources", sa.Column("old_secret_digest", sa.LargeBinary(), nullable=True))
    op.add_column(
        "resources", sa.Column("old_secret_until", sa.DateTime(timezone=True), nullable=True)
    )


def _activity() -> None:
    """Tying events to the write that they are a step of, and indexes for a user's activity."""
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
