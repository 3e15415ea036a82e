"""A change of owner that overtakes a consent, or an answer that is still on its way."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sqlalchemy import select

from authsrv.domain.accounts.users import user_id_of
from authsrv.domain.agents.models import Ownership
from authsrv.domain.connections.models import Connection
from authsrv.domain.ownership.sources import sources_of
from authsrv.domain.ownership.transfers import transfer_agent
from authsrv.server.jobs import run_if_due
from tests.support.admin import Admin, key_for
from tests.support.markets import endings, late_answer, state
from tests.support.marks import pooled_too
from tests.support.site import in_parallel

pytestmark = pooled_too


def live_connections(site):
    with site.node.session() as db:
        return db.scalars(select(Connection.id).where(Connection.ended_at.is_(None))).all()


def test_a_transfer_racing_with_consent_leaves_the_old_owner_nothing(ours, make_site):
    site = ours.open(make_site)
    app, people = site.register(), [ours.ada, ours.bob()]

    def transfer(to, after):
        for _ in range(after):  # so that it lands at a different point of the consent each time
            live_connections(site)
        with site.node.session.begin() as db:
            transfer_agent(site.node, db, ours.agent_id, user_id_of(db, f"email:{to.email}"))

    for turn in range(12):
        seller, buyer = people[turn % 2], people[1 - turn % 2]
        consent = partial(seller.approve, app.authorize(seller), agent_id=ours.agent_id)
        reply, _ = in_parallel(consent, partial(transfer, buyer, turn))
        assert reply.status_code in (303, 404)
        assert not live_connections(site)


def test_transfers_at_once_leave_one_owner(ours, make_site):
    site = ours.open(make_site)
    buyers = [site.sign_in(f"buyer{number}@example.com") for number in range(3)]

    def transfer(to):
        with site.node.session.begin() as db:
            transfer_agent(site.node, db, ours.agent_id, user_id_of(db, f"email:{to.email}"))

    in_parallel(*(partial(transfer, buyer) for buyer in buyers))
    with site.node.session() as db:
        assert len(db.scalars(select(Ownership)).all()) == 1


def test_a_sale_reported_while_consent_waits_for_the_source_is_not_missed(api, make_site):
    site = api.open(make_site)
    app, ada = site.register(), api.ada
    for connected_before in (False, True):
        api.sell(ada)
        if connected_before:
            api.key()
        page = app.authorize(ada)
        with (
            ThreadPoolExecutor() as pool,
            late_answer(sources_of(site.node).agents_api) as answered,
        ):
            consent = pool.submit(ada.approve, page, agent_id=api.agent_id)
            answered()
            api.put(api.agent_id, "email:bob@example.com")
            assert api.report_sale().status_code == 200
        assert consent.result().status_code == 404
        assert not live_connections(site)


def test_a_late_answer_does_not_undo_a_newer_one(api, make_site):
    site = api.open(make_site)
    key = api.key()
    api.remove(api.agent_id)
    with ThreadPoolExecutor() as pool, late_answer(sources_of(site.node).agents_api) as answered:
        report = pool.submit(api.report_sale)
        answered()
        api.sell(api.ada)
        assert api.report_sale().json() == {"ended": 0}
    assert report.result().json() == {"ended": 0}
    assert state(site, key) == "active"


def test_a_late_answer_about_the_seller_does_not_touch_the_buyer(api, make_site):
    site = api.open(make_site)
    api.key()
    bob = api.bob()
    api.sell(bob)
    site.clock.advance(seconds=30)  # the sweep's node runs a little ahead of Bob's
    with ThreadPoolExecutor() as pool, late_answer(sources_of(site.node).agents_api) as answered:
        sweep = pool.submit(run_if_due, site.node, "sweep")
        answered()
        site.clock.advance(seconds=-30)
        key = api.key(bob)
    assert sweep.result()
    assert api.calls["/owners"] < 15  # not again and again until the clock catches up
    assert "Paused" not in bob.get("/connections").text
    assert state(site, key) == "active"
    assert endings(site) == {"owner_changed": 1}


def test_a_sale_reported_while_the_operator_makes_a_key_is_not_missed(api, make_site):
    site = api.open(make_site)
    api.sell(api.ada)
    request = key_for(api.ada.email, agent_id=api.agent_id)
    with ThreadPoolExecutor() as pool, late_answer(sources_of(site.node).agents_api) as answered:
        made = pool.submit(Admin(site).post, "/keys", **request)
        answered()
        api.put(api.agent_id, "email:bob@example.com")
        assert api.report_sale().status_code == 200
    assert site.resource.introspect(made.result()["agent_api_key"]).json() == {"active": False}
