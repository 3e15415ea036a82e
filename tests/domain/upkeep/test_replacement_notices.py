"""After `revoke-all`, each owner is told what to replace."""

import pytest

from authsrv.core.db import batches
from tests.support.admin import mail_to
from tests.support.bulk import crashing_after, prune_up_to_now
from tests.support.keys import import_keys, old_key
from tests.support.marks import sqlite_only
from tests.support.outbox import deliver
from tests.support.smtp import text_of

pytestmark = sqlite_only


def test_an_owner_gets_one_mail_that_names_what_was_live(site, ada, app):
    chat = app.connect(ada)
    ada.create_key(label="Night bot"), ada.create_bootstrap_token(chat.agent_id)
    ada.create_key(label="Lapsed", end_date="2026-03-10")
    site.clock.advance(days=1)
    mail_to(site)
    site.cli("user", "revoke-all", "--yes")
    [text] = mail_to(site)
    assert 'Connect this app again: "Chat", from app.example.com' in text
    assert 'Make a new key in place of "Night bot", ending in' in text
    assert text.count('for "Atlas"') == 2


@pytest.mark.parametrize("commits", [3, 4])
def test_a_crash_between_batches_loses_and_repeats_no_mail(site, monkeypatch, commits):
    owners = [f"owner{number}@example.com" for number in range(4)]
    rows = [(old_key(), owner[:6], owner) for owner in owners for _ in range(2)]
    assert import_keys(site, rows).exit_code == 0
    monkeypatch.setattr(batches, "SIZE", 3)
    with crashing_after(commits):
        site.cli("user", "revoke-all", "--yes")
    deliver(site)
    assert 0 < len(site.mailbox.messages) < len(owners)
    prune_up_to_now(site)
    deliver(site)
    told = [(mail["To"], text_of(mail).count("Make a new key")) for mail in site.mailbox.messages]
    assert sorted(told) == [(owner, 2) for owner in owners]
