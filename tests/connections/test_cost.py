"""What the database does for the two calls that come all the time. `make bench` times them."""

from sqlalchemy import event

from tests.support.marks import sqlite_only


def statements_of(site, call):
    seen = []

    def note(_connection, _cursor, statement, parameters, *_):
        seen.append((statement, parameters))

    event.listen(site.node.engine, "before_cursor_execute", note)
    assert call().status_code == 200
    event.remove(site.node.engine, "before_cursor_execute", note)
    return seen


def test_a_public_client_refreshes_in_three_statements(site, ada, app):
    token = app.connect(ada).refresh
    seen = statements_of(site, lambda: app.refresh(token))
    assert [statement.split()[0] for statement, _ in seen] == ["SELECT", "UPDATE", "INSERT"]


@sqlite_only
def test_introspection_scans_nothing_and_reads_three_tables_from_their_indexes(site, ada, app):
    token = app.connect(ada).access
    (lookup, parameters), *_ = statements_of(site, lambda: site.resource.introspect(token))
    with site.node.engine.connect() as db:
        plan = [
            row.detail for row in db.exec_driver_sql(f"EXPLAIN QUERY PLAN {lookup}", parameters)
        ]
    assert {step.split()[0] for step in plan} == {"SEARCH"}
    covered = {step.split()[1] for step in plan if "COVERING INDEX" in step}
    assert covered == {"users", "agents", "ownerships"}
