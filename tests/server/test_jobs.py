"""Each job runs once across all nodes, and goes on when its node does not."""

from datetime import timedelta
from functools import partial

from authsrv.core.cluster import LEASE, Job, take_lease
from authsrv.server.jobs import JOBS, run_if_due
from tests.support.crowd import agent_of
from tests.support.markets import endings
from tests.support.marks import pooled_too
from tests.support.site import eventually, in_parallel

EVERY = timedelta(minutes=20)


@pooled_too
def test_of_many_nodes_one_takes_each_turn(site):
    for _ in range(3):
        assert sum(in_parallel(*[partial(run_if_due, site.node, "sweep")] * 6)) == 1
        site.clock.advance(minutes=19)
        assert not run_if_due(site.node, "sweep")
        site.clock.advance(minutes=1)


def test_a_lease_passes_on_when_it_lapses(site):
    take = partial(take_lease, site.node, "job", EVERY)
    first = take()
    assert take() is None
    site.clock.offset += LEASE
    second = take()
    assert second.started_at == first.started_at
    assert not first.finish(EVERY)

    site.clock.offset += EVERY  # a run that keeps crashing must not keep its early work fresh
    assert take().started_at > first.started_at + EVERY


def test_a_long_run_keeps_its_lease_and_a_stopping_node_hands_it_on(site, monkeypatch):
    rivals = []

    def steps(node, _):
        for _ in range(5):
            site.clock.advance(minutes=1)
            rivals.append(take_lease(node, "long", EVERY))
            yield

    monkeypatch.setitem(JOBS, "long", (EVERY, steps))
    assert run_if_due(site.node, "long", stopping=lambda: True)
    site.clock.offset += LEASE
    assert run_if_due(site.node, "long")
    assert rivals == [None] * 6


def test_real_workers_sweep_by_themselves_and_once_between_them(api, make_site, make_live_site):
    site = api.open_to_crowd(make_site, 3)
    api.sell_to_stranger(agent_of(0))

    def finished():
        with site.node.session() as db:
            return (job := db.get(Job, "sweep")) and job.holder is None

    live = make_live_site(workers=2, **api.settings)
    eventually(lambda: live.log.read_text().count("startup complete") == 2, 60)
    eventually(finished)
    live.process.terminate()  # each worker looks at start-up, and finishes that before it stops
    live.process.wait()
    assert endings(site) == {"owner_changed": 1}
    assert api.calls == {"/owners": 2}  # all three, then the disowned one again
