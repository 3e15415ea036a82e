"""Transactions that wait together on SQLite share a commit, and keep their own outcomes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from authsrv.core.db.group_commit import GroupCommit
from authsrv.core.errors import RequestError
from tests.support.marks import sqlite_only

pytestmark = sqlite_only


@pytest.fixture
def together(site):
    """Return a function that makes its arguments wait as one group, and gives their futures."""
    group = site.node.shared(GroupCommit)
    with site.node.engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE numbers (n)")

    def run(work):
        with site.node.session() as db:
            return group.run(db, work)

    def run_all(*works):
        busy = threading.Event()

        def hold_the_writer(_db):
            busy.set()
            while group._waiting.qsize() < len(works):
                pass

        with ThreadPoolExecutor(len(works) + 1) as pool:
            pool.submit(run, hold_the_writer)
            busy.wait()
            return [pool.submit(run, work) for work in works]

    return run_all


def add(number, error=None):
    def work(db):
        db.execute(sa.text("INSERT INTO numbers VALUES (:n)"), {"n": number})
        if error:
            raise error
        return number, db.get_transaction()

    return work


def stored(site):
    with site.node.engine.connect() as db:
        return sorted(db.scalars(sa.text("SELECT n FROM numbers")))


def test_callers_that_wait_together_share_one_transaction(site, together):
    numbers, transactions = zip(*(one.result() for one in together(add(1), add(2))), strict=True)
    assert list(numbers) == stored(site) == [1, 2]
    assert len(set(transactions)) == 1


def test_a_refusal_undoes_only_its_own_callers_work(site, together):
    first, refused, last = together(add(1), add(2, refusal := RequestError("No.")), add(3))
    assert refused.exception() is refusal
    assert [first.result()[0], last.result()[0]] == stored(site) == [1, 3]


def test_an_outage_fails_the_whole_group_at_once(site, together):
    full = sa.exc.OperationalError("", None, OSError("the disk is full"))
    assert [one.exception() for one in together(add(1), add(2, full))] == [full, full]
    assert stored(site) == []


def test_a_caller_holds_no_connection_while_it_waits(site):
    with site.node.session() as db:
        used = db.connection()
        assert site.node.shared(GroupCommit).run(db, lambda _: used.closed)
