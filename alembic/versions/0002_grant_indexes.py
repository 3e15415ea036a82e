"""Indexes that spare introspection the rows of users, agents and ownerships"""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_index("ix_users_grant", "users", ["id", "disabled_at"])
    op.create_index("ix_agents_grant", "agents", ["id", "name", "source"])
    op.create_index(
        "ix_ownerships_grant",
        "ownerships",
        ["agent_id", "user_id", "standing", "identity", "answered_at"],
    )
