import json

import pytest

from tests.support.bulk import crashing_after
from tests.support.crowd import agent_of, key_of
from tests.support.markets import OperatorsApi, endings, state
from tests.support.marks import sqlite_only


@pytest.fixture
def api():
    with OperatorsApi() as running:
        yield running


@sqlite_only
def test_a_revocation_that_its_pruning_finishes_stays_the_users_own(site, ada):
    ada.create_key()
    with crashing_after(1):
        ada.post("/account/secure")
    site.cli("sweep")
    events = map(json.loads, site.cli("events").stdout.splitlines())
    assert [one["actor"] for one in events if one["kind"] == "connection.ended"] == ["user"]


def test_it_says_what_it_ends_and_why_and_a_dry_run_changes_nothing(api, make_site):
    site = api.open_to_crowd(make_site, 5)
    api.put(agent_of(0), "email:buyer@example.com")
    api.remove(agent_of(1))
    rehearsed = site.records("sweep", "--dry-run")
    assert "Would end 1 connection." in site.cli("sweep", "--dry-run").stdout
    assert (state(site, key_of(0)), endings(site), site.mailbox.messages) == ("active", {}, [])

    done = site.records("sweep")
    assert done == {**rehearsed, "dry_run": False}
    reasons = {ended["agent_id"]: ended["reason"] for ended in done["ended"]}
    assert reasons == {agent_of(0): "owner_changed"}
    assert done["paused"] == 1
    assert len(site.mailbox.messages) == 1

    api.sell_to_stranger(agent_of(2))
    result = site.cli("sweep")
    for said in ("Ended 1 connection.", agent_of(2), "owner_changed", "2 confirmed"):
        assert said in result.stdout
    assert "4/4" in result.stderr


@sqlite_only
def test_it_fails_while_an_owner_is_unknown(api, make_site):
    site = api.open_to_crowd(make_site, 3)
    api.put(agent_of(0))
    for options in ([], ["--dry-run"], ["--force"]):
        result = site.cli("sweep", "--json", *options)
        report = json.loads(result.stdout)
        assert (result.exit_code, report["confirmed"], report["unknown"]) == (1, 2, 1)
    assert not endings(site)


def test_only_force_ends_a_large_share(api, make_site):
    site = api.open_to_crowd(make_site, 250)
    api.sell_to_stranger(*api.agents)
    for options in (["--dry-run"], []):
        result = site.cli("sweep", *options)
        assert result.exit_code == 1
        assert "250 paused" in result.stdout
        assert "--force" in result.stdout
    assert len(site.records("sweep", "--force", "--dry-run")["ended"]) == 250
    assert not endings(site)

    del site.environment["AUTHSRV_SMTP_URL"]
    assert len(site.records("sweep", "--force")["ended"]) == 250
    assert state(site, key_of(249)) == "ended"


@sqlite_only
def test_with_no_outside_source_there_is_nothing_to_report(site, ada):
    ada.create_key()
    result = site.cli("sweep")
    assert (result.exit_code, result.stdout) == (0, "Ended 0 connections.\n")
