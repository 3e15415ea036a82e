"""Admin tokens, and the token that made each change"""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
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
