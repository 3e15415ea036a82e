"""An index for listing ended connections, however few or old they are"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    has_end = sa.text("ended_at IS NOT NULL OR expires_at IS NOT NULL")
    op.create_index(
        "ix_connections_with_end",
        "connections",
        ["created_at", "id"],
        sqlite_where=has_end,
        postgresql_where=has_end,
    )
