"""Measure authsrv beside npm oidc-provider, and print the tables of docs/benchmarks.md."""

import compileall
import os
import time
from contextlib import ExitStack
from statistics import median

import click
import httpx2

from authsrv.guard.decisions import WAIT_SECONDS
from bench import data, portal, streams, sweep, waiting
from bench.load import compare, settle
from bench.servers import DATABASES, HERE, Rig

TOKENS, MANY_TOKENS = 100_000, 1_000_000
PARTS = (
    *("introspect", "million", "refresh", "guard", "memory"),
    *("gateway", "streams", "waiting", "start", "portal", "sweep"),
)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--rounds", default=11, show_default=True, type=click.IntRange(1, 49))
@click.option("--seconds", default=2, show_default=True, type=click.IntRange(1, 10))
def main(parts, rounds, seconds):
    parts = set(parts or PARTS)
    for name in [name for name in os.environ if name.startswith("AUTHSRV_")]:
        del os.environ[name]  # a deployment's settings must not reach these servers
    if parts - {"portal", "sweep"}:
        with Rig() as rig:
            targets = [*measure(rig, parts, rounds, seconds)]
        table(["Measure", "Target", *DATABASES], targets)
    if "portal" in parts:
        with Rig() as rig:
            pages = [*portal_pages(rig)]
        table(["Page, at 1,000 and 10,000 connections", *DATABASES], pages)
    if "sweep" in parts:
        sweep.main()


def measure(rig, parts, rounds, seconds):
    """Yield the rows of the table of targets."""
    sizes = [TOKENS, MANY_TOKENS] if "million" in parts else [TOKENS]
    click.echo("Filling the databases", err=True)
    stores = [rig.store(database, size) for size in sizes for database in DATABASES]
    with ExitStack() as stack:
        servers = [stack.enter_context(rig.authsrv(store)) for store in stores]
        ours, large = servers[:2], servers[2:]
        peer = stack.enter_context(rig.peer(TOKENS))
        for server in servers:
            settle(server)
        if parts & {"introspect", "million"}:
            yield from introspection(peer, ours, large, rounds, seconds)
        if "refresh" in parts:
            yield from refreshes(peer, ours, rounds, seconds)
        if "guard" in parts:
            yield guard(rig, ours, rounds)
        if "memory" in parts:
            yield memory(ours)
        if "gateway" in parts:
            yield from gateway(rig, peer, stores[:2], rounds, seconds)
    if "streams" in parts:
        yield open_streams(rig, stores[:2])
    if "waiting" in parts:
        yield from waiting_calls(rig, stores[:2], rounds, seconds)
    if "start" in parts:
        compileall.compile_dir(HERE.parent / "authsrv", quiet=1)  # as installing it does
        taken = [median(first_answer(rig, store) for _ in range(5)) for store in stores[:2]]
        yield ["Time to first answer", "under 2 s", *(judged(f"{s:.2f} s", s < 2) for s in taken)]


def introspection(peer, ours, large, rounds, seconds):
    found = compare([peer, *ours, *large], "introspect", rounds, seconds)
    show("Introspections", found)
    yield ratios("Introspections a second, against oidc-provider", found, ours, [peer] * 2, (3, 2))
    bar, p99s = found[peer].p99_ms, [found[one].p99_ms for one in ours]
    cells = [judged(f"{p99:.1f} ms", p99 < bar) for p99 in p99s]
    yield ["Their p99", f"below oidc-provider's {bar:.1f} ms", *cells]
    if large:
        yield ratios("At 1,000,000 tokens, against 100,000", found, large, ours, (0.8, 0.8))


def refreshes(peer, ours, rounds, seconds):
    found = compare([peer, *ours], "refresh", rounds, seconds)
    show("Refreshes", found)
    yield ratios("Refreshes a second, against oidc-provider", found, ours, [peer] * 2, (0.4, 0.3))


def guard(rig, ours, rounds):
    with ExitStack() as stack:
        bare = stack.enter_context(rig.tools("bare", ours[0]))
        guarded = [stack.enter_context(rig.tools("guarded", one)) for one in ours]
        found = compare([bare, *guarded], "call", rounds, seconds=1, connections=1)
    added = [found[one].p50_ms - found[bare].p50_ms for one in guarded]
    name = f"The guard adds to a tool call of {found[bare].p50_ms:.2f} ms"
    return [name, "under 2 ms", *(judged(f"{ms:.2f} ms", ms < 2) for ms in added)]


def gateway(rig, peer, stores, rounds, seconds):
    with ExitStack() as stack:
        upstream = stack.enter_context(rig.upstream(TOKENS))
        proxy = stack.enter_context(rig.proxy(peer, upstream))
        ours = [stack.enter_context(rig.authsrv(store, upstream)) for store in stores]
        for server in ours:
            settle(server)
        found = compare([proxy, *ours], "call", rounds, seconds)
        alone = compare([upstream, proxy, *ours], "call", rounds, seconds=1, connections=1)
    show("Tool calls", found)
    yield ratios("Gateway calls a second, against the proxy", found, ours, [proxy] * 2, (2, 2))
    bar, *added = (alone[one].p50_ms - alone[upstream].p50_ms for one in (proxy, *ours))
    cells = [judged(f"{ms:.2f} ms", ms <= bar) for ms in added]
    yield ["The gateway adds to a tool call", f"at most the proxy's {bar:.2f} ms", *cells]


def open_streams(rig, stores):
    cells = []
    for store in stores:
        with rig.upstream(TOKENS) as upstream, rig.authsrv(store, upstream) as server:
            added, busy = streams.measure(server)
        cells.append(judged(f"{added:.0f} MB ({busy:.0%} of a core)", added < 100))
    return [f"{streams.MANY:,} open streams add", "under 100 MB", *cells]


def waiting_calls(rig, stores, rounds, seconds):
    rates, renewals, delays = [], [], []
    for store in stores:
        with rig.upstream(TOKENS) as upstream, rig.authsrv(store, upstream) as server:
            settings = rig.settings(store.url)
            share, renewed, taken = waiting.measure(server, settings, rounds, seconds)
        rates.append(judged(f"{share:.2f}x", share >= 0.8))
        renewals.append(f"{renewed:.2f}x")
        delays.append(judged(f"{max(taken):.2f} s ({median(taken):.2f})", max(taken) < 1))
    yield [f"Introspections a second, with {waiting.MANY:,} waiting calls", "0.8x", *rates]
    yield [f"The same, while each is sent again every {WAIT_SECONDS} s", "none", *renewals]
    yield ["From approval to result, longest (and median)", "under 1 s", *delays]


def memory(ours):
    used = [(one.megabytes("Pss"), one.megabytes("Rss")) for one in ours]
    cells = [judged(f"{pss:.0f} MB ({rss:.0f})", pss < 150) for pss, rss in used]
    return ["A worker's PSS (and RSS)", "under 150 MB", *cells]


def first_answer(rig, store):
    with httpx2.Client(auth=store.credentials, trust_env=False) as http:
        started = time.perf_counter()
        with rig.authsrv(store) as server:
            reply = http.post(f"{server.url}/introspect", data={"token": data.token_of("at", 0)})
            assert reply.json()["active"]
            return time.perf_counter() - started


def portal_pages(rig):
    found = [portal.measure(rig, database) for database in DATABASES]
    for page in portal.PAGES:
        cells = [
            judged(f"{few:.0f} and {many:.0f} ms, {more} queries", many <= 2 * few and more <= some)
            for (few, some), (many, more) in (one[page] for one in found)
        ]
        yield [f"`{page}`", *cells]


def ratios(name, found, servers, others, targets):
    cells = []
    for server, other, target in zip(servers, others, targets, strict=True):
        ratio = found[server].per_second / found[other].per_second
        cells.append(judged(f"{ratio:.2f}x", ratio >= target))
    return [name, " and ".join(f"{target}x" for target in dict.fromkeys(targets)), *cells]


def judged(figure, met):
    return f"{figure}, {'met' if met else 'MISSED'}"


def show(what, found):
    rows = [
        [
            server.name if server.name not in DATABASES else f"authsrv, {server.name}",
            f"{server.tokens:,}",
            f"{one.per_second:,.0f}",
            f"{one.p50_ms:.1f}",
            f"{one.p99_ms:.1f}",
            f"{one.cpu_us:,.0f}",
        ]
        for server, one in found.items()
    ]
    table(["Server", "Tokens", f"{what} a second", "p50, ms", "p99, ms", "CPU each, µs"], rows)


def table(head, rows):
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    print(lines[0], "|---" * len(head) + "|", *lines[1:], "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
