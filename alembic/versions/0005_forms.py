"""Remember forms that have created something, and the end date of a bootstrap token's keys"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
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
