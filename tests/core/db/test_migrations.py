import json
import re
from contextlib import ExitStack
from pathlib import Path
from pkgutil import walk_packages
from unittest import mock

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from click.testing import CliRunner

import authsrv
from authsrv.app import create_app
from authsrv.cli import main
from authsrv.core import ASSETS, logs
from authsrv.core.db import migrations
from authsrv.core.db.engine import Base
from authsrv.core.environment import SettingsError as SettingsError
from tests.support.marks import sqlite_only
from tests.support.programs import free_port
from tests.support.site import in_parallel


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


@pytest.mark.parametrize(
    "command", ["sweep --dry-run", "user list", "events", "resource add https://a.example.com"]
)
def test_a_command_creates_an_empty_schema_but_leaves_an_older_one_alone(
    command, tmp_path, engine_for
):
    def run(words, folder):
        return CliRunner().invoke(main, words.split(), env={"AUTHSRV_DATA_DIR": str(folder)})

    assert run(command, tmp_path / "empty").exit_code == 0
    older = engine_for(f"sqlite:///{tmp_path}/authsrv.db")
    migrations.upgrade(older, "0002")
    for words in (command, "check"):
        refused = run(words, tmp_path)
        assert refused.exit_code == 1
        assert "authsrv db upgrade" in refused.output
    with older.connect() as connection:
        assert migrations.revision_of(connection) == "0002"
    assert run("db upgrade", tmp_path).exit_code == run(command, tmp_path).exit_code == 0


def test_serve_and_create_app_upgrade_an_older_schema(tmp_path, engine_for, monkeypatch):
    def serve():
        with mock.patch("authsrv.cli.serve.run"), mock.patch.dict("os.environ"):
            assert CliRunner().invoke(main, ["serve", "--port", free_port()]).exit_code == 0

    monkeypatch.setattr(logs, "configure", lambda: None)
    monkeypatch.setenv("AUTHSRV_DATA_DIR", str(tmp_path))
    for number, start in enumerate([serve, lambda: create_app().extensions["node"].close()]):
        monkeypatch.setenv("AUTHSRV_DATABASE_URL", url := f"sqlite:///{tmp_path}/{number}.db")
        migrations.upgrade(older := engine_for(url), "0002")
        start()
        with older.connect() as connection:
            assert migrations.revision_of(connection) == migrations.REVISIONS[-1]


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
