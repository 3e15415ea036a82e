"""Pausing an agent's trading, and the device that approved a connection"""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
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
