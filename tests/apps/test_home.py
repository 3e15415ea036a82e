import socket

import pytest

from tests.apps.home import Home


def test_nothing_is_started_where_there_is_a_network(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with Home(tmp_path) as home, pytest.raises(RuntimeError, match="eth0"):
        home.run("touch", "started")
    assert not (tmp_path / "started").exists()


def test_nothing_of_our_environment_reaches_an_app(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a real key")
    with Home(tmp_path) as home:
        home.run("env")
    assert f"HOME={tmp_path}" in home.printed()
    assert "a real key" not in home.printed()
