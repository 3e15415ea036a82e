import socket
import sys

from click.testing import CliRunner

from authsrv.cli import main
from tests.support.marks import sqlite_only
from tests.support.operations import reached_at
from tests.support.programs import free_port, running


def test_a_failure_to_start_is_one_line(tmp_path):
    (tmp_path / "notes.txt").write_text("This is no database. " * 50)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, settings, expected in [
            (taken.getsockname()[1], {}, "Address already in use. Choose another --port"),
            (None, {"ISSUER": "http://auth.example.com"}, "AUTHSRV_ISSUER: must use https"),
            (None, {"DATA_DIR": f"{tmp_path}/notes.txt"}, "AUTHSRV_DATA_DIR: "),
            (None, {"DATABASE_URL": f"sqlite:///{tmp_path}/notes.txt"}, "is not a database"),
            (None, {"DATABASE_URL": f"sqlite:///{tmp_path}/no/db"}, "unable to open"),
            (None, {"DATABASE_URL": "postgres://me:hunter2@127.0.0.1:x/db"}, "DATABASE_URL: is"),
            (
                None,
                {"DATABASE_URL": f"postgres://me:hunter2@127.0.0.1:{free_port()}/db"},
                "Connection refused",
            ),
        ]:
            env = {f"AUTHSRV_{k}": v for k, v in {"DATA_DIR": str(tmp_path), **settings}.items()}
            result = CliRunner().invoke(main, ["serve", "--port", port or free_port()], env=env)
            [line] = result.output.splitlines()
            assert result.exit_code == 1
            assert expected in line
            assert "hunter2" not in line


@sqlite_only
def test_a_plain_wsgi_server_runs_the_whole_flow(site, tmp_path):
    port = free_port()
    server = (
        "from wsgiref.simple_server import make_server; from authsrv.app import create_app;"
        f"make_server('127.0.0.1', {port}, create_app()).serve_forever()"
    )
    log = tmp_path / "wsgi.log"
    with (
        running([sys.executable, "-c", server], port=port, log=log, env=site.environment),
        reached_at(site, f"http://127.0.0.1:{port}") as plain,
    ):
        ada, app = plain.sign_in("ada@example.com"), plain.register()
        connected = app.connect(ada)
        assert site.records("user", "connections", "email:ada@example.com")[0]["last_used_at"]
        assert app.refresh(connected.refresh).status_code == 200
        ada.post(f"/connections/{connected.id}/revoke", decision="allow")
        assert not plain.resource.accepts(connected.access)
    assert '"route": "/token"' in log.read_text()
