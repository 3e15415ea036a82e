"""Unlinking a method, and securing or deleting an account: what the owner is told."""

import pytest

from tests.support.accounts import accounts, everything_stored
from tests.support.actors import words
from tests.support.backend import ExampleBackend
from tests.support.chain import Key
from tests.support.google import scripted_google
from tests.support.marks import sqlite_only
from tests.support.outbox import deliver
from tests.support.smtp import text_of

pytestmark = sqlite_only

ADA, WORK, GMAIL = "ada@example.com", "work@example.com", "ada@gmail.com"


def subjects(site, about):
    deliver(site)
    return sorted(mail["To"] for mail in site.mailbox.messages if about in mail["Subject"])


@pytest.fixture
def google():
    with scripted_google() as running:
        yield running


def test_unlinking_names_every_agent_that_goes_with_the_method(make_site):
    with ExampleBackend() as api:
        site = make_site(agents_url=api.url, agents_token=api.token)
        ada = site.sign_in(ADA)
        ada.sign_in(WORK, link=1)
        api.put("1", f"email:{WORK}", name="Atlas")
        api.put("2", f"email:{WORK}", name="Borealis")
        api.put("3", f"email:{WORK}", f"email:{ADA}", name="Shared")
        api.put("4", f"email:{ADA}", name="Private")
        ada.create_key(agent_id="1")

        page = words(ada.get("/account/unlink", identity=f"email:{WORK}"))
        named = [name for name in ("Atlas", "Borealis", "Shared", "Private") if name in page]
        assert (named, page.count("Atlas")) == (["Atlas", "Borealis"], 1)
        assert "could not be loaded" not in page
        with api.down():
            page = words(ada.get("/account/unlink", identity=f"email:{WORK}"))
        assert "Atlas" in page
        assert "could not be loaded" in page


def test_google_and_its_address_are_unlinked_at_once(make_site, google):
    site, wallet = make_site(**google.settings), Key()
    google.sign_in(ada := site.person(), email=GMAIL)
    page = ada.get("/account/unlink", identity="google:1001")
    assert "link another method first" in words(page)
    both = ada.post(f"/account/unlink?identity=google:1001&also=email:{GMAIL}")
    assert "only way to sign in" in words(both)
    assert accounts(site) == [[f"email:{GMAIL}", "google:1001"]]

    ada.sign_in_with_wallet(wallet, link=True)
    site.clock.advance(days=1)
    confirm = ada.form(ada.get("/account/unlink", identity="google:1001"), "Unlink both").submit()
    assert len(accounts(site)[0]) == 3
    ada.form(ada.sign_in(GMAIL, next=confirm.url.params["next"]), "Confirm").submit()
    assert accounts(site) == [[wallet.identity]]
    assert subjects(site, "unlinked") == [GMAIL]
    google.sign_in(site.person(), email=GMAIL)
    assert [wallet.identity] in accounts(site)


def test_unlinking_is_mailed_also_to_the_address_that_was_unlinked(site, ada):
    ada.sign_in(WORK, link=1)
    ada.post("/account/unlink?identity=email:nobody@example.com")
    ada.post(f"/account/unlink?identity=email:{WORK}")
    assert subjects(site, "unlinked") == [ADA, WORK]
    assert f"Email: {WORK}" in text_of(site.mailbox.wait_for(ADA, containing="no longer"))


def test_securing_is_mailed_to_every_address(site, ada):
    ada.sign_in(WORK, link=1)
    ada.post("/account/secure")
    assert subjects(site, "secured") == [ADA, WORK]


@pytest.mark.parametrize("by", ["owner", "operator"])
def test_deleting_is_mailed_and_then_no_address_is_kept(site, ada, by):
    ada.sign_in(WORK, link=1)
    if by == "owner":
        ada.post("/account/delete")
    else:
        assert site.cli("user", "delete", ADA, "--yes").exit_code == 0
    assert "@example.com" not in everything_stored(site)
    assert subjects(site, "deleted") == [ADA, WORK]


def test_a_refused_deletion_is_not_mailed(site, ada):
    ada.post("/agents", agent_name="Atlas")
    assert "Archive" in words(ada.post("/account/delete"))
    assert subjects(site, "deleted") == []
