"""An owner whom mail cannot reach learns in the portal what the operator has done."""

import pytest
from sqlalchemy import select

from authsrv.domain.accounts.models import BrowserSession
from authsrv.domain.activity.attention import changes_by_operator
from tests.support.actors import words
from tests.support.admin import Admin, key_for
from tests.support.chain import Key
from tests.support.marks import sqlite_only
from tests.support.statements import statements_of
from tests.support.writes import trading_site


@pytest.fixture
def site(make_site):
    return trading_site(make_site, service_name="Acme")


def test_an_owner_with_no_address_sees_it_at_their_next_visit_however_late(site):
    admin, wallet = Admin(site), Key()

    def visit():
        (person := site.person()).sign_in_with_wallet(wallet)
        return words(person.get("/connections"))

    assert "did not ask" not in visit()
    site.clock.advance(days=1)
    made = admin.post("/keys", **key_for(wallet.identity, label="<b>Nightly</b>"))
    admin.ok("PATCH", f"/connections/{made['id']}", {"scope": "mcp:trade"})
    ended = admin.post("/keys", **key_for(wallet.identity, label="Brief"))
    admin.ok("DELETE", f"/connections/{ended['id']}")
    admin.post(f"/users/{wallet.identity}/identities", identity="google:42")
    site.clock.advance(days=60)

    page = visit()
    assert "Acme made the key <b>Nightly</b>" in page
    assert "Acme changed the access of <b>Nightly</b>" in page
    assert "Acme linked a sign-in method" in page
    assert "Brief" not in page
    site.clock.advance(minutes=1)
    assert "did not ask" not in visit()


@sqlite_only
def test_an_owner_who_was_mailed_is_not_told_twice(site, ada):
    Admin(site).post("/keys", **key_for())
    assert "Acme made" not in words(ada.get("/connections"))


@sqlite_only
def test_an_account_that_the_operator_made_is_not_told_of_its_own_first_method(site):
    Admin(site).post("/keys", **key_for((wallet := Key()).identity))
    (person := site.person()).sign_in_with_wallet(wallet)
    page = words(person.get("/connections"))
    assert ("Acme made the key" in page, "Acme linked" in page) == (True, False)


@sqlite_only
def test_looking_for_them_does_not_read_the_owners_trades(site):
    site.sign_in("ada@example.com")
    with site.node.session() as db, statements_of(site) as seen:
        changes_by_operator(db, db.scalars(select(BrowserSession)).one(), site.clock(), 3)
        query, parameters = seen[-1]
        plan = db.connection().exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", parameters).all()
    assert "ix_events_activity_of_user (user_id=? AND kind=?" in str(plan)
