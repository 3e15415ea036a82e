"""Recording what a site asks of its database."""

from contextlib import contextmanager

from sqlalchemy import event

from tests.support.outbox import in_courier


@contextmanager
def statements_of(site):
    """Yield a list that gains each statement run in the block, with its parameters."""
    seen = []

    def note(_connection, _cursor, statement, parameters, *_):
        if not in_courier():
            seen.append((statement, parameters))

    event.listen(site.node.engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        event.remove(site.node.engine, "before_cursor_execute", note)
