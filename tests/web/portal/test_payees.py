"""Trusting a payee is loosening, and the owner and the operator can see and undo it."""

import pytest

from authsrv.domain.writes import trusting
from tests.support.accounts import everything_stored
from tests.support.actors import words
from tests.support.admin import Admin, mail_to
from tests.support.marks import sqlite_only
from tests.support.passkeys import add_passkey, asks_for_passkey, finish_step, on_localhost
from tests.support.payees import ALICE, MALLORY, POISONED, agent_page, to, trust
from tests.support.writes import ASK, Trader, trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site, **on_localhost())


@pytest.fixture
def key(ada):
    return Trader.unattended(ada)


@sqlite_only
def test_trusting_needs_the_passkey_and_its_page_names_the_payee(site, ada, key):
    passkey = add_passkey(ada)
    step = trust(key, ALICE)
    assert asks_for_passkey(step)
    assert key.tries(**to(ALICE)) == ASK
    passkey.confirm(ada, step)
    assert key.tries(**to(ALICE)) == "run"

    asked = key.ask(**to(POISONED))
    warning = f"New payee {POISONED} (careful: it looks like {ALICE}, but is not)"
    assert warning in words(key.decide(asked))
    step = ada.post(asked["approval_url"], decision="allow", trust_payee="yes")
    assert ("and trust a payee" in words(step), warning in words(step)) == (True, True)
    assert key.confirms(asked, **to(POISONED)) == ASK
    answer = passkey.answer(ada, asked["write_id"])  # one touch is enough for both
    ada.post(asked["approval_url"], decision="allow", trust_payee="yes", passkey=answer)
    assert key.tries("1", **to(POISONED), arguments={}) == "run"


@sqlite_only
def test_without_a_passkey_it_needs_a_recent_sign_in_and_no_key_will_do(site, ada, key):
    site.clock.advance(minutes=30)
    asked, fields = key.ask(**to(ALICE)), {"decision": "allow", "trust_payee": "yes"}
    bearer = {"Authorization": f"Bearer {key.token}"}
    for url in asked["approval_url"], f"/agents/{key.agent_id}/payees":
        assert not site.http.post(url, data=fields | {"payee": ALICE}, headers=bearer).is_success
    login = ada.post(asked["approval_url"], **fields)
    assert key.confirms(asked, **to(ALICE)) == ASK
    finish_step(ada, login)
    assert key.tries("1", **to(ALICE), arguments={}) == "run"


@sqlite_only
def test_rejecting_trusts_nobody_and_the_list_shows_a_new_payee_unfolded(ada, key):
    trust(key, "alice@example.com")
    asked = key.ask(**to("\u0430lice@example.com"))
    unfolded = words(ada.get("/approvals")).partition("Details")[0]
    assert "New payee \u0430⟨U+0430⟩lice@example.com Careful" in unfolded
    ada.post(asked["approval_url"], decision="deny", trust_payee="yes")
    assert key.tries("1", **to("\u0430lice@example.com"), arguments={}) == ASK


@sqlite_only
def test_two_new_payees_in_one_batch_are_compared_with_each_other(ada, key):
    add_passkey(ada)
    asked = key.ask(**to([MALLORY, ALICE, POISONED]))
    page = words(ada.get(asked["approval_url"]))
    assert page.count("looks like another new payee in this request") == 2
    assert f"New payee {MALLORY} Careful" not in page
    assert "Read the look-alike warning first" in page
    assert f"{POISONED} (careful: it looks like {ALICE}, but" in words(key.decide(asked))


@sqlite_only
def test_securing_the_account_removes_its_payees_and_says_so(site, ada, key):
    others = Trader.unattended(site.sign_in("bob@example.com"))
    for trader in key, others:
        trust(trader, MALLORY)
    page = ada.get("/account/secure")
    secured = ada.form(page, "Secure my account").submit()
    assert Trader.unattended(ada, agent_id=key.agent_id).tries(**to(MALLORY)) == ASK
    assert others.tries(**to(MALLORY)) == "run"
    [notice] = [mail for mail in mail_to(site) if "was secured" in mail]
    assert all("payee" in told for told in (words(page), words(secured), notice))


@sqlite_only
def test_the_form_takes_what_is_pasted_and_says_what_is_wrong(ada, key, monkeypatch):
    mail_to(ada.site)
    trust(key, f" {ALICE}\u200b\n")
    assert key.tries(**to(ALICE)) == "run"
    [mail] = mail_to(ada.site)
    assert f"/agents/{key.agent_id}" in mail
    for gap in "\r\n", " ", "\u200d":  # as when a mail wrapped the address
        assert "trusted already" in words(trust(key, ALICE[:20] + gap + ALICE[20:]))
    assert "trusted already" in words(trust(key, ALICE.lower(), name="Al"))
    mail_to(ada.site)
    assert "looks like another of your payees" in words(trust(key, POISONED))
    [mail] = mail_to(ada.site)
    assert f"{POISONED} (careful: it looks like {ALICE}" in mail
    renamed = ada.form(agent_page(key), "Set name for Al").submit(name="<b>Alice")
    assert f"<b>Alice {ALICE}" in words(renamed)

    monkeypatch.setattr(trusting, "MAX_TRUSTED", 2)
    for payee, cause in (" ", "is empty"), ("x" * 257, "at most 256"), ("bob", "can have 2"):
        refused = trust(key, payee, name="Kept")
        assert (refused.status_code, cause in words(refused)) == (400, True)
        assert ada.form(refused, "Trust this payee").fields["name"] == ["Kept"]


def test_the_operator_lists_and_removes_them(site, ada, key):
    admin = Admin(site)
    trust(key, ALICE, name="Alice")
    trust(key, MALLORY)
    first = admin.get("/payees", user=ada.email, agent_id=key.agent_id, limit=1)
    rest = admin.get("/payees", after=first["next"])
    listed = {one["payee"]: one for one in first["payees"] + rest["payees"]}
    assert (listed.keys(), rest["next"]) == ({ALICE, MALLORY}, None)
    assert (listed[ALICE]["name"], listed[ALICE]["resource"]) == ("Alice", site.resource.url)
    assert admin.get(f"/writes/{key.ask(**to(ALICE))['write_id']}")["payees"] == [ALICE]

    path = f"/payees/{listed[ALICE]['id']}"
    assert admin.call("DELETE", path, user="bob@example.com").status_code == 404
    admin.ok("DELETE", path)
    assert [key.tries(**to(payee)) for payee in (ALICE, MALLORY)] == [ASK, "run"]
    events = [one for one in admin.get("/events")["events"] if one["kind"].startswith("payee.")]
    assert [(one["kind"], one["actor"], one["detail"]["payee"]) for one in events] == [
        ("payee.trusted", "user", ALICE),
        ("payee.trusted", "user", MALLORY),
        ("payee.removed", "operator", ALICE),
    ]


def test_they_are_exported_with_the_account_and_erased_with_it(site, ada, key):
    admin = Admin(site)
    trust(key, ALICE, name="Landlady")
    key.ask(**to(ALICE))
    [exported] = admin.get(f"/users/{ada.email}/export")["payees"]
    assert (exported["payee"], exported["name"]) == (ALICE, "Landlady")
    admin.ok("DELETE", f"/users/{ada.email}")
    assert [word for word in (ALICE.lower(), "landlady") if word in everything_stored(site)] == []
