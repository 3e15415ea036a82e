import os
import stat
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from sqlalchemy import make_url

from authsrv.core.db.engine import open_engine
from authsrv.core.environment import SettingsError as SettingsError
from authsrv.core.node import Node
from authsrv.core.settings import load_settings
from authsrv.guard import Config
from tests.support.site import in_parallel


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, encoding="utf-8"):
    Path(".env").write_bytes(text.encode(encoding))
    return load_settings()


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_with_no_settings_the_issuer_follows_the_port_and_the_data_is_private():
    settings = load_settings(9000)
    assert settings.issuer == "http://127.0.0.1:9000"
    assert len(set(in_parallel(*[settings.resolve_secret_key] * 8))) == 1
    for path, mode in (("authsrv-data", 0o700), ("authsrv-data/secret-key", 0o600)):
        assert mode_of(Path(path)) == mode


def test_a_key_file_that_was_emptied_is_refused():
    load_settings().resolve_secret_key()
    Path("authsrv-data/secret-key").write_text("\n")
    with pytest.raises(SettingsError, match="holds no key"):
        load_settings().resolve_secret_key()


def test_a_data_folder_may_have_any_name(tmp_path):
    url = read("AUTHSRV_DATA_DIR='50%25 sure?'").resolve_database_url()
    assert make_url(url).database == str(tmp_path / "50%25 sure?" / "authsrv.db")


def test_settings_are_read_as_people_write_them():
    settings = read(
        "\ufeff# Production\r\n\r\n"
        "export AUTHSRV_ISSUER = 'HTTPS://Auth.Example.com:443/'\r\n"
        "authsrv_database_url=postgres://me:pw@db/authsrv  # as hosts print it\r\n"
        "AUTHSRV_TRUSTED_PROXIES=10.0.0.0/8, ::1\r\n"
        'AUTHSRV_MAIL_FROM="Cafe\u0301 <hello@example.com>"\r\n'
        "AUTHSRV_SMTP_URL=\r\n"
        "AUTHSRV_CLIENT_SECRET=the guard's\r\nAUTHSRV_SERVICE_PORT=80\r\nOTHER=1"
    )
    assert settings.issuer == "https://auth.example.com"
    assert settings.database_url == "postgresql+psycopg://me:pw@db/authsrv"
    assert [*map(str, settings.trusted_proxies)] == ["10.0.0.0/8", "::1/128"]
    assert settings.mail_from == "Café <hello@example.com>"
    assert settings.smtp_url is None
    assert ":pw@" not in repr(settings)


def test_several_database_hosts_are_read_as_libpq_writes_them():
    url = read("AUTHSRV_DATABASE_URL=postgres://me:a,b@one:6432,two,[::1]:7/db?sslmode=require")
    engine = open_engine(url.database_url)
    given = engine.dialect.create_connect_args(engine.url)[1]
    assert (given["host"], given["port"]) == ("one,two,::1", "6432,,7")
    assert (given["password"], given["dbname"], given["sslmode"]) == ("a,b", "db", "require")


def test_the_environment_wins_over_the_file(monkeypatch):
    monkeypatch.setenv("AUTHSRV_SERVICE_NAME", "Acme")
    assert read("AUTHSRV_SERVICE_NAME=Other").service_name == "Acme"


@pytest.mark.parametrize(
    ("line", "blamed"),
    [
        ("ISSUER=http://auth.example.com", "ISSUER: must use https"),
        ("ISSUER=auth.example.com", "ISSUER: must start with a scheme"),
        ("ISSUER=https://example.com/auth", "ISSUER: must be an origin"),
        ("DATABASE_URL=mysql://me:hunter2@db/x", "DATABASE_URL"),
        ("DATABASE_URL=sqlite:///:memory:", "DATABASE_URL"),
        ("DATABSE_URL=postgres://me:hunter2@db/x", "DATABSE_URL: is not a setting. Did you mean"),
        ("SIGNUP=false", "SIGNUP: is not a setting. Did you mean AUTHSRV_ALLOW_SIGNUP?"),
        ("DB=postgres://me:hunter2@db/x", "DB: is not a setting"),
        ("PORT=9000", "PORT: is not a setting"),
        ("SMTP_PORT=587", "SMTP_PORT: is not a setting"),
        ("DATABASE_POOL_SIZE=0", "DATABASE_POOL_SIZE"),
        ("SECRET_KEY=hunter2", "SECRET_KEY"),
        ("METRICS_TOKEN=hunter2", "METRICS_TOKEN"),
        ("SMTP_URL=smtp://me:hunter2/@mail:587", "SMTP_URL"),
        ("RPC_URLS=https://rpc.example.com/hunter2", "RPC_URLS: must be JSON"),
        ('RPC_URLS={"base": "https://rpc.example.com/hunter2"}', "RPC_URLS"),
        ("TRUSTED_PROXIES=*", "TRUSTED_PROXIES"),
        ("GOOGLE_CLIENT_SECRET=hunter2", "GOOGLE_CLIENT_ID: needed with"),
        ("AGENTS_URL=https://api.example.com", "AGENTS_TOKEN: needed with"),
        (f"AGENT_REGISTRY=eip155:1:0x{'a' * 40}", "RPC_URLS: needs the chain"),
        ("ALLOW_SIGNUP=maybe", "ALLOW_SIGNUP"),
    ],
)
def test_a_bad_setting_is_named_in_one_line_without_its_value(line, blamed):
    with pytest.raises(SettingsError) as raised:
        read(f"AUTHSRV_{line}")
    [message] = str(raised.value).splitlines()
    assert message.startswith(f"AUTHSRV_{blamed}")
    assert "hunter2" not in message


@pytest.mark.parametrize("line", ['AUTHSRV_ISSUER="https://a', "AUTHSRV_ISSUER: x", "AUTHSRV_LOGO"])
def test_a_line_that_cannot_be_read_is_not_skipped(line):
    with pytest.raises(SettingsError, match="line 3 is not NAME=value"):
        read(f"A=1\n\n{line}\n")


@pytest.mark.parametrize(
    "before",
    [
        *("\u200b", "\ufeff", "\u2060", "\0", "$env:", "$", "-", "`", "//", ";", "1."),
        *("OTHER=1 ", "AUTHSRV_SERVICE_NAME=Acme", 'OTHER="unclosed\n'),
    ],
)
def test_a_setting_that_something_before_it_would_hide_is_refused_by_line(before):
    with pytest.raises(SettingsError, match=r"\.env: line 3 "):
        read(f'A=1\n\n{before}AUTHSRV_ALLOW_SIGNUP=false\n# 12"\n')


@pytest.mark.parametrize(
    "prefix", ["AUTHSVR_", "AUTH_SRV_", "AUTHSRV", "_AUTHSRV_", "\u0410UTHSRV_"]
)
def test_a_setting_with_a_misspelled_prefix_is_refused(prefix):
    assert read("AUTH_SECRET_KEY=another program's\nDATABASE_URL=its own").secret_key is None
    with pytest.raises(SettingsError, match=r"Did you mean AUTHSRV_ALLOW_SIGNUP|line 1 "):
        read(f"{prefix}ALLOW_SIGNUP=false")


def test_variables_for_tls_proxies_and_postgresql_reach_the_libraries_that_read_them():
    Path("ca.pem").touch()
    given = {"SSL_CERT_FILE": "ca.pem", "PGPASSWORD": "pw", "https_proxy": "http://127.0.0.1:1"}
    lines = [f"{name}={value}" for name, value in given.items()]
    with mock.patch.dict(os.environ, {"PGUSER": "kept"}, clear=True):
        read("\n".join([*lines, "PGUSER=lost", "BROKER_KEY=not for other programs"]))
        assert os.environ == {**given, "PGUSER": "kept"}
        Path("ca.pem").unlink()
        with pytest.raises(SettingsError, match="SSL_CERT_FILE: there is no file"):
            load_settings()


def test_a_variable_that_was_pasted_with_an_invisible_character_is_refused(monkeypatch):
    monkeypatch.setenv("\u200bAUTHSRV_ALLOW_SIGNUP", "false")
    with pytest.raises(SettingsError, match=r"u200bAUTHSRV_ALLOW_SIGNUP"):
        load_settings()


def test_a_file_saved_as_utf_16_says_so():
    with pytest.raises(SettingsError, match="save this file as UTF-8"):
        read("AUTHSRV_SERVICE_NAME=Acme", "utf-16")


def test_the_names_that_the_guard_and_kubernetes_set_are_let_through(monkeypatch):
    for name in Config.model_fields.keys() - {"issuer"}:
        monkeypatch.setenv(f"AUTHSRV_{name.upper()}", "the guard's")
    for service in ("AUTHSRV", "AUTHSRV_DATABASE"):
        for name, value in {
            "SERVICE_HOST": "10.0.0.1",
            "SERVICE_PORT": "80",
            "SERVICE_PORT_HTTP": "80",
            "PORT": "tcp://10.0.0.1:80",
            "PORT_80_TCP": "tcp://10.0.0.1:80",
            "PORT_80_TCP_PROTO": "tcp",
        }.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    assert load_settings().service_name == "authsrv"
    monkeypatch.setenv("AUTHSRV_SIGNUP", "false")
    with pytest.raises(SettingsError, match="AUTHSRV_SIGNUP"):
        load_settings()


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_secret_is_kept_as_typed(quote):
    secret = "a${x}b${PATH}c${y:-z}$d#e"
    assert read(f"AUTHSRV_METRICS_TOKEN={quote}{secret}{quote}").metrics_token == secret


@pytest.mark.parametrize("more", ["", "AUTHSRV_DATABASE_URL=sqlite:///shared/named.db"])
def test_a_shared_data_folder_is_left_alone_and_our_files_in_it_are_private(more):
    (shared := Path("shared")).mkdir()
    shared.chmod(0o1777)
    with closing(Node(read(f"AUTHSRV_DATA_DIR=shared\n{more}"))) as node:
        assert node.secret_key
        assert [mode_of(path) for path in shared.iterdir()] == [0o600] * 4
    assert mode_of(shared) == 0o1777


def test_a_backup_that_was_copied_into_the_data_folder_is_made_private():
    (restored := Path("authsrv.db")).touch()
    restored.chmod(0o644)
    Node(read("AUTHSRV_DATA_DIR=.")).close()
    assert mode_of(restored) == 0o600


def test_the_pool_size_is_a_setting():
    with closing(Node(read("AUTHSRV_DATABASE_POOL_SIZE=5"))) as node:
        assert node.engine.pool.size() == 5


@pytest.mark.parametrize(
    "line",
    [
        "AUTHSRV_DATA_DIR=${HOME}/authsrv",
        "AUTHSRV_METRICS_TOKEN=${THE_METRICS_TOKEN}",
        "AUTHSRV_METRICS_TOKEN=$(openssl rand -hex 16)",
    ],
)
def test_a_variable_that_was_meant_to_be_expanded_is_refused(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".env").write_text(line)
    with pytest.raises(SettingsError, match=f"{line.partition('=')[0]}: .*not expanded"):
        load_settings()
