"""Commands that end connections for good say how many, and ask first on a terminal."""

import io

import pytest

from authsrv.domain.connections.models import Connection
from tests.support.bulk import count
from tests.support.markets import OperatorsApi, endings
from tests.support.marks import sqlite_only
from tests.support.site import RESOURCE


class Terminal(io.BytesIO):
    def isatty(self):
        return True


@sqlite_only
@pytest.mark.parametrize(
    ("command", "ends"),
    [
        (f"resource remove {RESOURCE}", 3),
        (f"resource onboarding {RESOURCE} --scope mcp:trade", 1),
        ("client block {client}", 1),
        ("agent transfer {agent} --to bob@example.com", 3),
        ("user revoke ada@example.com", 3),
        ("user revoke ada@example.com --connection {connection}", 1),
        ("user disable ada@example.com", 3),
        ("user delete ada@example.com", 3),
        ("user revoke-all", 3),
    ],
)
def test_nothing_ends_until_the_operator_has_seen_the_count(site, ada, app, command, ends):
    site.sign_in("bob@example.com")
    chat = app.connect(ada)
    ada.create_key(agent_id=chat.agent_id), ada.create_bootstrap_token(chat.agent_id)
    words = command.format(client=app.client_id, agent=chat.agent_id, connection=chat.id).split()
    before = site.cli("events").stdout

    declined = site.cli(*words, input=Terminal(b"\n"))
    assert (declined.exit_code, site.cli("events").stdout) == (1, before)
    assert f"ends {ends} connection" in declined.stderr
    assert site.resource.accepts(chat.access)

    assert f"Ended {ends} connection" in site.cli(*words, input=Terminal(b"y\n")).stdout
    assert count(site, Connection, Connection.ended_at.is_not(None)) == ends


@sqlite_only
def test_a_script_is_not_asked_and_neither_is_one_who_says_yes(site, ada):
    for options, keyboard in (((), None), (("--yes",), Terminal())):
        key = ada.create_key()
        assert site.cli("user", "revoke", "ada@example.com", *options, input=keyboard).stderr == ""
        assert not site.resource.accepts(key)


@sqlite_only
def test_a_forced_sweep_asks_too(make_site):
    with OperatorsApi() as api:
        site = api.open_to_crowd(make_site, 3)
        api.sell_to_stranger(*api.agents)
        assert "ends 3 connections" in site.cli("sweep", "--force", input=Terminal(b"n\n")).stderr
    assert not endings(site)
