import pytest

POOLED = "postgresql_pooled"  # PostgreSQL behind PgBouncer; conftest.py says which tests get it


def _on(*databases):
    return pytest.mark.parametrize("database_url", databases, indirect=True)


# For a test that is slow and does not turn on storage.
sqlite_only = _on("sqlite")
postgres_only = _on("postgresql", POOLED)
pooled_only = _on(POOLED)
