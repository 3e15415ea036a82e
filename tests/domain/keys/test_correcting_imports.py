"""`authsrv key edit`."""

from decimal import Decimal

import pytest
from sqlalchemy import select

from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.operator_edits import correct_keys
from tests.support.admin import mail_to
from tests.support.bulk import count
from tests.support.keys import claims, import_keys, old_key
from tests.support.marks import sqlite_only
from tests.support.statements import statements_of
from tests.support.writes import ASK, Trader, trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site)


def imported(site, agent_id, owner, *options):
    key = old_key()
    result = import_keys(site, [(key, agent_id, owner)], "--scope", "mcp:trade", *options)
    assert result.exit_code == 0, result.output
    return Trader(None, site.resource, key, claims(site, key)["connection_id"], agent_id)


def test_imported_keys_keep_working_and_their_owners_hear_of_a_loosening(site, ada):
    key, own = imported(site, "1042", "ada@example.com"), Trader.with_key(ada)
    assert key.tries() == ASK
    mail_to(site)
    loosen = ("key", "edit", "--confirm", "never", "--daily-limit", "$100")
    assert site.records(*loosen) == {"changed": 1, "unchanged": 0}
    assert site.records(*loosen) == {"changed": 0, "unchanged": 1}
    assert (key.tries("30"), own.tries()) == ("run", ASK)
    [told] = mail_to(site)
    assert "Confirmation: never (was on this site)" in told

    site.cli("key", "edit", "--write-limit", "20")
    assert (key.tries("21"), key.tries("20"), mail_to(site)) == ("POLICY_BLOCKED", "run", [])
    site.cli("key", "edit", "--write-limit", "1,000,000")
    assert key.remaining() == "50.00"
    assert site.cli("events").stdout.count('"connection.limited", "actor": "operator"') == 3


@sqlite_only
def test_one_key_that_cannot_be_changed_changes_none(site):
    limited = imported(site, "1", "ada@example.com", "--daily-limit", "50")
    unlimited = imported(site, "2", "bob@example.com")
    assert "--daily-limit: Agent 2" in site.cli("key", "edit", "--confirm", "never").stderr
    for wrong in (("--daily-limit", ""), ("--write-limit", "1k"), (), ("--agent", "3")):
        assert site.cli("key", "edit", *wrong).exit_code != 0
    assert (limited.tries(), unlimited.tries()) == (ASK, ASK)

    for only in (("--agent", "1"), ("--owner", "ada@example.com")):
        assert sum(site.records("key", "edit", "--confirm", "never", *only).values()) == 1
    assert (limited.tries(), unlimited.tries()) == ("run", ASK)


def test_many_keys_are_locked_and_committed_together(site):
    keys = [(old_key(), f"a{n // 2}", "ada@example.com") for n in range(40)]
    import_keys(site, keys, "--scope", "mcp:trade")
    site.resource.api("/connections/revoke", token=keys[5][0])
    with site.node.session() as db, statements_of(site) as statements:
        ids = db.scalars(select(Connection.id)).all()
        assert sum(correct_keys(site.node, db, ids, {"per_write": Decimal(20)})) == 39
    assert sum(not text.startswith("INSERT INTO events") for text, _ in statements) < 10
    assert count(site, Connection, Connection.write_limit == Decimal(20)) == 39

    assert site.records("key", "edit", "--daily-limit", "50")["changed"] == 39
    assert len(mail_to(site)) == 20  # two keys share each agent's limit
