"""No write reaches a payee that its owner has not trusted, unless they approved it on the site."""

import csv

import pytest

from authsrv.domain.writes import payees
from tests.support.actors import words
from tests.support.admin import Admin, mail_to
from tests.support.bulk import prune_up_to_now
from tests.support.marks import sqlite_only
from tests.support.payees import ALICE, MALLORY, POISONED, agent_page, remove, to, trust
from tests.support.statements import statements_of
from tests.support.writes import ASK, Trader

FIRST, SECOND = "a" * 16, "b" * 16


@pytest.fixture
def key(ada):
    """It trades unattended, and may pay Alice."""
    key = Trader.unattended(ada)
    trust(key, ALICE, name="Alice")
    return key


def test_only_a_trusted_payee_is_paid_unasked(key):
    for payee in ALICE, ALICE.lower(), ALICE.upper(), [ALICE, ALICE.lower()]:
        assert key.tries("1", **to(payee)) == "run"
    for payee in MALLORY, POISONED, f"{ALICE} ", f"{ALICE}\u200b", ALICE[2:], [ALICE, MALLORY]:
        for amount in "1", "0":
            asked = key.ask(amount, **to(payee))
            assert (asked["code"], asked["confirm"]) == (ASK, "site")
            assert key.confirms(asked, amount, **to(payee)) == ASK
    assert key.remaining() == "96.00"


@sqlite_only
@pytest.mark.parametrize("mode", [{"confirm": "chat"}, {"ask_above": "50"}])
def test_neither_the_chat_nor_a_small_amount_lets_a_new_payee_through(ada, mode):
    key = Trader.with_key(ada, daily_limit="100", **mode)
    asked = key.ask(**to("bob"))
    assert (asked["confirm"], key.confirms(asked, **to("bob"))) == ("site", ASK)
    trust(key, "bob")
    assert key.ask("11", **to("bob")).get("confirm") == mode.get("confirm")
    assert key.ask("11", **to("Bob"))["confirm"] == "site"


@sqlite_only
def test_a_payee_that_cannot_be_used_is_refused_with_the_cause(site, key):
    for payee, cause in [
        *((missing, "is missing") for missing in (None, [], [ALICE, None])),
        *((empty, "is empty") for empty in ("", "  ", [ALICE, ""])),
        *((other, "must be text") for other in (7, {"to": ALICE}, [[ALICE]], "a\0b", "a\nb")),
        ("x" * 257, "at most 256 characters"),
        ([ALICE] * 101, "can name 100 payees"),
    ]:
        reply = site.resource.write(key.token, **to(payee))
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert key.remaining() == "100.00"


@sqlite_only
def test_an_approval_pays_only_the_payee_that_it_showed_and_trusts_nobody(key):
    asked = key.approved(**to("bob"), meaning="m")
    for other in to(MALLORY), to(["bob", MALLORY]):
        assert key.confirms(asked, **other, meaning="m") == "CONFIRMATION_INVALID"
        assert key.tries(**other, meaning="m") == ASK
    assert key.confirms(asked, **to("bob"), meaning="m") == "run"
    assert key.tries("5", **to("bob")) == ASK


def test_a_tick_trusts_the_payee_and_the_approved_call_runs_once(site, ada, key):
    asked, queued = key.ask(**to(MALLORY)), key.ask("7", **to(MALLORY), arguments={})
    mail_to(site)
    ada.form(ada.get(asked["approval_url"]), "Approve").submit(trust_payee="yes")
    [notice] = mail_to(site)
    assert MALLORY in notice

    assert key.ask(**to(MALLORY))["write_id"] == asked["write_id"]  # it came without its token
    assert key.confirms(asked, **to(MALLORY)) == "ALREADY_RAN"
    assert key.tries("7", **to(MALLORY), arguments={}) == "run"
    assert key.confirms(queued, "7", **to(MALLORY), arguments={}) == "ALREADY_RAN"
    assert "Nothing is waiting" in words(ada.get("/approvals"))
    assert key.remaining() == "83.00"

    assert f"Payee trusted: {MALLORY}" in words(ada.get("/activity"))
    assert f"To {MALLORY}" in words(ada.get("/activity"))
    rows = csv.DictReader(ada.get("/activity.csv").text.splitlines())
    assert [row["payee"] for row in rows if row["write_id"]] == [MALLORY, MALLORY]


@sqlite_only
def test_a_rejected_payment_does_not_run_unasked_once_its_payee_is_trusted(site, key):
    key.decide(key.ask("90", **to("bob")), "deny")
    trust(key, "bob")
    assert key.tries("90", **to("bob")) == "CONFIRMATION_REJECTED"
    site.clock.advance(minutes=2)
    assert [key.tries("90", **to("bob")) for _ in range(2)] == [ASK, ASK]
    assert key.tries("5", **to("bob"), arguments={}) == "run"


@sqlite_only
def test_a_tick_does_not_trust_again_a_payee_that_was_removed_in_another_tab(ada, key):
    trust(key, "carol")
    form = ada.form(ada.get(key.ask(**to(["carol", "bob", ALICE]))["approval_url"]), "Approve")
    remove(key, "Alice")
    form.submit(trust_payee="yes")
    assert [key.tries("1", **to(payee)) for payee in (ALICE, "bob")] == [ASK, "run"]


def test_removing_holds_for_every_call_that_has_begun(ada, key):
    chat = Trader.with_key(ada, agent_id=key.agent_id, confirm="chat", daily_limit="100")
    in_chat = chat.ask(**to(ALICE))
    assert in_chat["confirm"] == "chat"
    approved = key.approved(None, **to(ALICE), arguments={})
    assert key.tries(**to(ALICE), attempt_id=FIRST) == "run"

    remove(key, "Alice")
    assert chat.repeat(in_chat, **to(ALICE))["confirm"] == "site"
    assert key.confirms(approved, None, **to(ALICE), arguments={}) == ASK
    assert key.tries(**to(ALICE), attempt_id=FIRST) == "PAYEE_NOT_TRUSTED"
    assert key.tries(**to(ALICE), attempt_id=SECOND, continues=FIRST) == "PAYEE_NOT_TRUSTED"
    assert key.tries(**to(ALICE)) == ASK
    assert f"Payee removed: {ALICE}" in words(ada.get("/activity"))


def test_removing_also_cancels_an_approval_that_is_handed_back_afterwards(key):
    approved = key.approved(None, **to(ALICE))
    assert key.confirms(approved, None, **to(ALICE), attempt_id=FIRST) == "run"
    remove(key, "Alice")
    assert key.undispatched(FIRST).is_success
    assert key.confirms(approved, None, **to(ALICE)) == ASK


@sqlite_only
def test_an_approved_write_to_a_new_payee_can_continue_but_not_to_another(key):
    assert key.confirms(key.approved(**to("bob")), **to("bob"), attempt_id=FIRST) == "run"
    goes_on = {"attempt_id": SECOND, "continues": FIRST}
    assert key.tries(**to(ALICE), **goes_on) == "CONFIRMATION_INVALID"
    assert key.tries(**to("bob"), **goes_on) == "run"


def test_trust_is_for_one_owner_agent_and_server(site, ada, key):
    vault = site.add_resource("https://vault.example.com/mcp")
    vault.declare_writes("withdraw")
    others = Trader.unattended(ada), Trader.unattended(ada, resource=vault, agent_id=key.agent_id)
    assert [other.tries(**to(ALICE)) for other in others] == [ASK, ASK]

    bob, admin = site.sign_in("bob@example.com"), Admin(site)
    assert bob.post(f"/agents/{key.agent_id}/payees", payee="bob").status_code == 404
    for owner in bob, ada:  # nor does it come back with the agent
        admin.post(f"/agents/{key.agent_id}/transfer", to=owner.email)
        assert Trader.unattended(owner, agent_id=key.agent_id).tries(**to(ALICE)) == ASK


def test_the_agents_page_says_only_what_is_known_of_each_payees_payments(site, key):
    trust(key, "bob")
    assert "bob No payment on record" in words(agent_page(key))
    key.ask("20", **to(ALICE))
    site.clock.advance(days=2)
    key.report(key.ask("9", **to(ALICE.lower())), "succeeded", amount_usd="5.50")
    key.report(key.ask("40", **to(ALICE)), "not_run")
    key.ask("30", **to([ALICE, "bob"]))
    key.confirms(key.approved(None, **to("bob")), None, **to("bob"))
    shared = "A share of 1 payment to several payees, since"
    page = words(agent_page(key))
    assert f"Alice {ALICE} Paid $25.50 in 2 payments · {shared} 10 Mar 2026" in page
    assert "10 Mar 2026 UTC · 2 of them may not have gone through" in page
    assert f"bob 1 payment of unknown amount · {shared} 12 Mar 2026" in page

    site.clock.advance(days=site.node.settings.history_days - 1)
    prune_up_to_now(site)
    key.owner.sign_in()
    assert f"Paid $5.50 in 1 payment · {shared} 12 Mar 2026" in words(agent_page(key))


def test_a_busy_agents_page_adds_up_only_its_latest_payments_and_says_so(site, key, monkeypatch):
    monkeypatch.setattr(payees, "MOST_ADDED_UP", 2)
    trust(key, "bob")
    for payee in "bob", ALICE, ALICE, ALICE:
        key.report(key.ask("10", **to(payee)), "succeeded")
        site.clock.advance(days=1)
    page = words(agent_page(key))
    assert f"{ALICE} Paid $20.00 in 2 payments, since 12 Mar 2026" in page
    assert "bob No payment after 11 Mar 2026" in page


@sqlite_only
def test_only_a_write_that_names_a_payee_looks_one_up(site, key):
    for fields, lookups in ({}, 0), (to(ALICE), 1):
        with statements_of(site) as statements:
            assert key.tries(**fields) == "run"
        assert sum("FROM payees" in sql for sql, _ in statements) == lookups
