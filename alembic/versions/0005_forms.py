"""Remember forms that have created something, and the end date of a bootstrap token's keys"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("connections", sa.Column("keys_expire_at", sa.DateTime(timezone=True)))
