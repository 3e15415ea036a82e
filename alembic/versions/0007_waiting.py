"""Asking only above an amount, and what a request's page says about limits"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("connections", sa.Column("ask_above", sa.BigInteger()))
    op.add_column("writes", sa.Column("exit", sa.Boolean()))
    op.add_column("writes", sa.Column("refusal", sa.Text()))
