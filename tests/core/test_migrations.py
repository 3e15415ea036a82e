import json
import re
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from pkgutil import walk_packages

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

import authsrv
from authsrv.core import migrations
from authsrv.core.assets import ASSETS
from authsrv.core.database import Base, open_engine
from authsrv.core.settings import SettingsError
from tests.support.actors import App, Resource
from tests.support.marks import POOLED, sqlite_only
from tests.support.site import MovedClock, in_parallel, local_site


@pytest.fixture(params=["sqlite", "postgresql", POOLED])
def empty_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/empty.db"
    url = request.getfixturevalue("postgres").create_database()
    return request.getfixturevalue("through_pooler")(url) if request.param == POOLED else url


@pytest.fixture
def engine_for():
    with ExitStack() as stack:

        def open_one(url):
            engine = open_engine(url)
            stack.callback(engine.dispose)
            return engine

        yield open_one


def test_revisions_are_numbered_in_the_order_they_apply():
    scripts = ScriptDirectory(ASSETS / "alembic").walk_revisions()
    assert [script.revision for script in scripts][::-1] == migrations.REVISIONS


def test_nodes_that_start_together_migrate_once(empty_url, engine_for, monkeypatch):
    runs, migrate = [], migrations._migrate
    monkeypatch.setattr(migrations, "_migrate", lambda *given: runs.append(migrate(*given)))
    engines = [engine_for(empty_url) for _ in range(4)]
    in_parallel(*(lambda engine=engine: migrations.upgrade(engine) for engine in engines))
    assert len(runs) == 1
    for engine in engines:
        with engine.connect() as connection:
            assert migrations.revision_of(connection) == migrations.REVISIONS[-1]


def test_a_migration_that_fails_leaves_nothing_behind(empty_url, engine_for):
    engine = engine_for(empty_url)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE tokens (in_the_way integer)")
    with pytest.raises(sa.exc.DBAPIError):
        migrations.upgrade(engine)
    assert sa.inspect(engine).get_table_names() == ["tokens"]


def rules_of(engine):
    """What Alembic does not compare: keys, checks, partial indexes and table options."""
    inspector = sa.inspect(engine)

    def text(rule):
        return json.dumps(rule, default=lambda clause: clause.text, sort_keys=True)

    return {
        (table, text(rule))
        for table in Base.metadata.tables
        for rule in (
            inspector.get_pk_constraint(table),
            inspector.get_table_options(table),
            *inspector.get_check_constraints(table),
            *inspector.get_indexes(table),
        )
    }


def test_the_models_and_the_migrations_agree(database_url, engine_for, request, tmp_path):
    for module in walk_packages(authsrv.__path__, "authsrv."):
        if "__tablename__" in Path(module.module_finder.find_spec(module.name).origin).read_text():
            __import__(module.name)
    migrated = engine_for(database_url)
    with migrated.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []

    if migrated.name == "sqlite":
        modelled = engine_for(f"sqlite:///{tmp_path}/modelled.db")
    else:
        modelled = engine_for(request.getfixturevalue("postgres").create_database())
    Base.metadata.create_all(modelled)
    rules = rules_of(migrated)
    assert rules == rules_of(modelled)
    assert any(re.search(r'_where": "[^"]*removed_at IS NULL', rule) for _, rule in rules)


def test_an_older_program_refuses_a_newer_database(site):
    with site.node.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    for command in (["db", "upgrade"], ["user", "list"], ["check"]):
        result = site.cli(*command)
        assert result.exit_code == 1
        assert "(revision 9999) was written by a newer authsrv" in result.output


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("revision_*.json")))
def test_data_of_a_released_schema_survives_the_upgrade(
    path, empty_url, engine_for, mailbox, tmp_path
):
    frozen, engine = json.loads(path.read_text()), engine_for(empty_url)
    migrations.upgrade(engine, frozen["revision"])
    schema = sa.MetaData()
    schema.reflect(engine)
    with engine.begin() as connection:
        for name, rows in frozen["rows"].items():
            table = schema.tables[name]
            for row in rows:
                values = {column: thaw(table.c[column], value) for column, value in row.items()}
                connection.execute(table.insert().values(values))

    clock = MovedClock(datetime.fromisoformat(frozen["now"]))
    with local_site(empty_url, mailbox, tmp_path, clock=clock, resource=None) as site:
        assert site.node.revision == migrations.REVISIONS[-1]
        resource, app = Resource(site, **frozen["resource"]), App(site, frozen["client_id"])
        for token, claims in frozen["introspections"].items():
            assert claims.items() <= resource.introspect(token).json().items()
        for token, status in frozen["refreshes"].items():
            assert app.refresh(token).status_code == status


def thaw(column, value):
    read = {bytes: bytes.fromhex, datetime: datetime.fromisoformat}.get(column.type.python_type)
    return read(value) if read else value


def copy_by_backup(url, request, folder):
    """With the commands of docs/deployment.md."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(sa.make_url(url).database)) as live:
            live.execute("VACUUM INTO ?", [str(folder / "backup.db")])
        return f"sqlite:///{folder}/backup.db"
    postgres, dump = request.getfixturevalue("postgres"), folder / "backup.dump"
    copy = postgres.create_database()
    source, target = (f"--dbname={one.replace('+psycopg', '')}" for one in (url, copy))
    subprocess.check_call([postgres.bin / "pg_dump", "--format=custom", f"--file={dump}", source])
    subprocess.check_call([postgres.bin / "pg_restore", target, dump])
    return copy


def test_a_restore_revives_revoked_access_until_revoke_all(site, ada, app, request, tmp_path):
    connected = app.connect(ada)
    url = copy_by_backup(site.node.database_url, request, tmp_path)
    ada.post(f"/connections/{connected.id}/revoke")

    with local_site(url, site.mailbox, tmp_path) as restored:
        site.resource.site = restored
        assert site.resource.accepts(connected.access)
        assert restored.cli("user", "revoke-all", "--yes").exit_code == 0
        assert not site.resource.accepts(connected.access)
        if restored.node.engine.name == "sqlite":
            with restored.node.engine.connect() as connection:
                assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def migrate_with(engine, change, monkeypatch):
    """Run `change`, given Alembic's operations, as if it were the one missing migration."""
    monkeypatch.setattr(
        migrations,
        "_migrate",
        lambda opened, _: change(Operations(MigrationContext.configure(opened))),
    )
    migrations.upgrade(engine, "next")


@sqlite_only
def test_a_migration_can_rebuild_a_table_that_other_rows_point_to(site, ada, app, monkeypatch):
    connected, rules = app.connect(ada), rules_of(site.node.engine)

    def rebuild(op):
        for table in ("connections", "users", "tokens"):
            with op.batch_alter_table(table, recreate="always") as batch:
                batch.add_column(sa.Column("note", sa.Text))

    migrate_with(site.node.engine, rebuild, monkeypatch)
    assert site.resource.accepts(connected.access)
    assert rules_of(site.node.engine) == rules
    with ExitStack() as stack:
        for _ in range(site.node.engine.pool.checkedin()):
            pooled = stack.enter_context(site.node.engine.connect())
            assert pooled.exec_driver_sql("PRAGMA foreign_keys").scalar() == 1


@sqlite_only
def test_a_migration_that_breaks_a_foreign_key_is_undone(site, ada, app, monkeypatch):
    connected = app.connect(ada)
    with pytest.raises(SettingsError, match="rows of tokens"):
        migrate_with(
            site.node.engine, lambda op: op.execute("DELETE FROM connections"), monkeypatch
        )
    assert site.resource.accepts(connected.access)
