"""The operator's pauses, and a resource's former URLs and secret"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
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
