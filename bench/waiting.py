"""What calls that wait for their owners cost a gateway, and how soon one gets its result.

Each call is from a different connection. It is sent again whenever its wait runs out, as a model
would send it. With staggered first waits, that happens at an even rate.
"""

import asyncio
import random
import threading
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import replace
from queue import Queue

import aiohttp
import sqlalchemy as sa

from authsrv.core.node import Node
from authsrv.core.secrets import digest
from authsrv.domain.accounts.step_up import OPERATOR
from authsrv.domain.connections.models import Connection, Token
from authsrv.domain.writes import approvals
from authsrv.domain.writes.models import Write
from authsrv.guard.decisions import WAIT_SECONDS
from bench.data import token_of
from bench.load import compare, settle
from bench.servers import CLIENT_CORE, on_core
from bench.streams import allow_many_files

MANY = 1000
APPROVALS = 20

_CALL = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "pay"}}


def measure(gateway, settings, rounds, seconds):
    """Return introspection's share of its usual rate under each load, and the results' delays."""
    allow_many_files()
    rounds, seconds = min(rounds, 9), min(seconds, 2)  # so that they fit in one wait

    readers = replace(gateway, tokens=gateway.tokens - MANY)
    tokens = [token_of("at", number) for number in range(readers.tokens, gateway.tokens)]

    def rate():
        return compare([readers], "introspect", rounds, seconds, quiet=False)[readers].per_second

    with closing(Node(settings)) as node:
        _let_trade(node, tokens)
        before = rate()
        with _calls(gateway, tokens, staggered=False):
            held = rate()
        with _calls(gateway, tokens, staggered=True) as (write_ids, results):
            renewed = rate()
            chosen = random.sample(range(MANY), APPROVALS)
            delays = [_approve(node, write_ids[number], results[number]) for number in chosen]
        settle(gateway)
        usual = (before + rate()) / 2
    return held / usual, renewed / usual, delays


def _let_trade(node, tokens):
    digests = [*map(digest, tokens)]
    theirs = Connection.id.in_(sa.select(Token.connection_id).where(Token.digest.in_(digests)))
    with node.session.begin() as db:
        db.execute(sa.update(Connection).where(theirs).values(scope="mcp:trade"))


def _approve(node, write_id, result):
    """Approve as another node would, and return the seconds until the call has its result."""
    time.sleep(random.random() / 2)  # so as not to fall in step with the gateway's polling
    started = time.perf_counter()
    with node.session.begin() as db:
        approvals.approve(db, db.get_one(Write, write_id), node.clock(), OPERATOR)
    return result.get(timeout=30) - started


@contextmanager
def _calls(gateway, tokens, *, staggered):
    """Keep a call waiting for each token. Yield write ids, and queues of when results came."""
    write_ids, results, stop = [], defaultdict(Queue), threading.Event()

    async def ask(http, number, seconds):
        headers = {"Authorization": f"Bearer {tokens[number]}", "Prefer": f"wait={seconds}"}
        async with http.post(f"{gateway.url}/mcp", json=_CALL, headers=headers) as reply:
            reply.raise_for_status()
            return (await reply.json())["result"].get("structuredContent", {}).get("approvalUrl")

    async def keep_waiting(http, number):
        waits = iter([random.randint(1, WAIT_SECONDS)] if staggered else [])
        while await ask(http, number, next(waits, WAIT_SECONDS)):
            pass
        results[number].put(time.perf_counter())

    async def run():
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
            asyncio.TaskGroup() as group,
        ):
            links, calls = [await ask(http, number, 0) for number in range(MANY)], []
            for number in range(MANY):
                calls.append(group.create_task(keep_waiting(http, number)))
                if number % 20 == 19:  # this call queues behind the others, and so paces them
                    await ask(http, number, 0)
            write_ids.extend(link.rpartition("/")[2] for link in links)
            await asyncio.to_thread(stop.wait)
            for call in calls:
                call.cancel()

    def check_callers():
        if not callers.is_alive():
            raise SystemExit("A waiting call failed.")

    with on_core(CLIENT_CORE):
        callers = threading.Thread(target=lambda: asyncio.run(run()))
        callers.start()
    try:
        while len(write_ids) < MANY:
            callers.join(0.2)
            check_callers()
        yield write_ids, results
        check_callers()
    finally:
        stop.set()
        callers.join()
