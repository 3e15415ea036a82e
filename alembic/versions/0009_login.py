"""The operator's own login: when a person last authenticated, and their address for notices"""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("identities", sa.Column("notice_address", sa.Text()))
    op.add_column("browser_sessions", sa.Column("authenticated_at", sa.DateTime(timezone=True)))
    op.execute("UPDATE browser_sessions SET authenticated_at = signed_in_at")
