"""How soon one worker answers, and how much memory it has after a load."""

import httpx2

from bench import data
from bench.report import Target, judged
from bench.timing import Load, in_turns, milliseconds

TITLE = "A worker"


def measure(rig):
    with httpx2.Client(trust_env=False) as http:
        found = in_turns(rig.stores(), lambda one: _first_answer(rig, http, one), rig.plan.rounds)
    cells = [judged(f"{ms / 1e3:.2f} s", ms < 2000) for ms in found.values()]
    yield Target("Time to first answer", "under 2 s", cells)
    yield Target("A worker's PSS (and RSS)", "under 150 MB", [_memory(rig, one) for one in found])


def _first_answer(rig, http, store):
    def start():
        url, form = f"{rig.authsrv(store).url}/introspect", {"token": data.token_of("at", 0)}
        assert http.post(url, data=form, auth=store.credentials).json()["active"]

    with rig.part():
        return milliseconds(start)


def _memory(rig, store):
    server = rig.authsrv(store)
    for name in ("introspect", "refresh"):
        Load(server, name).run(2, settling=False)
    pss, rss = server.megabytes("Pss"), server.megabytes("Rss")
    return judged(f"{pss:.0f} MB ({rss:.0f})", pss < 150)
