import asyncio
from contextlib import aclosing

import pytest
import sqlalchemy as sa
import uvloop

from authsrv.core.errors import Unavailable
from authsrv.core.secrets import digest
from authsrv.domain.connections.validation import TOKENS, find_token
from authsrv.server import lookups
from authsrv.server.lookups import Lookups
from tests.support.marks import pooled_too, postgres_and_pooled, postgres_only

pytestmark = pooled_too

END_OTHER_SESSIONS = sa.text(
    "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
    " WHERE datname = current_database() AND pid <> pg_backend_pid()"
)


def run(site, scenario, runner=uvloop.run):
    async def main():
        async with aclosing(Lookups(TOKENS, site.node.database_url)) as tokens:
            return await scenario(tokens)

    return runner(main())


def test_each_of_many_lookups_gets_the_row_that_sqlalchemy_reads(site, ada, app):
    known = [app.connect(ada).access for _ in range(2)]
    asked = [*known, *(f"unknown{number}" for number in range(lookups.MAX_BATCH)), *known]

    async def all_at_once(tokens):
        return await asyncio.gather(*(tokens.find(digest(token)) for token in asked))

    with site.node.session() as db:
        expected = [find_token(db, token) for token in asked]
    assert all(expected[:2])
    assert run(site, all_at_once) == expected


def test_a_lookup_never_joins_a_query_that_has_started(site, ada, app, monkeypatch):
    connected, read, late = app.connect(ada), Lookups._read, []
    wanted = digest(connected.access)

    async def revoke_before_returning(tokens, keys):
        rows = await read(tokens, keys)
        if not late:
            ada.post(f"/connections/{connected.id}/revoke", decision="allow")
            late.append(tokens.find(wanted))
        return rows

    async def race(tokens):
        return await tokens.find(wanted), await late[0]

    monkeypatch.setattr(Lookups, "_read", revoke_before_returning)
    before, after = run(site, race)
    assert (bool(before.ended_at), bool(after.ended_at)) == (False, True)


@postgres_only
@pytest.mark.parametrize("runner", [uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def test_a_connection_that_was_dropped_while_idle_costs_no_lookup(site, ada, app, runner):
    wanted = digest(app.connect(ada).access)

    async def around_a_drop(tokens):
        first = await tokens.find(wanted)
        with site.node.engine.connect() as db:
            assert db.scalars(END_OTHER_SESSIONS).all()
        return first, await tokens.find(wanted)

    first, second = run(site, around_a_drop, runner)
    assert second == first


@postgres_and_pooled
def test_the_late_reply_to_a_query_that_hung_reaches_nobody(site, ada, app, monkeypatch):
    first, second = (digest(app.connect(ada).access) for _ in range(2))
    monkeypatch.setattr(lookups, "LOOKUP_SECONDS", 0.5)

    async def around_a_lock(tokens):
        await tokens.find(first)
        with site.node.engine.begin() as db:
            db.execute(sa.text("LOCK TABLE tokens"))
            with pytest.raises(Unavailable):
                await tokens.find(first)
        monkeypatch.undo()
        return await tokens.find(second)

    assert run(site, around_a_lock).digest == second
