"""Keep the time until which a source can take back its answer that an agent is gone"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("ownerships", sa.Column("gone_until", sa.DateTime(timezone=True)))
