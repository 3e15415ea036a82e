"""Markdown tables, and figures judged against their targets."""

from typing import NamedTuple

from bench.data import DATABASES

REQUEST_GROWTH = 1.5  # how much longer a request may take at ten times the data
LINEAR = 10


class Target(NamedTuple):
    measure: str
    goal: str
    cells: list[str]  # one for each database


def judged(figure, met):
    return f"{figure}, {'met' if met else 'MISSED'}"


def at_least(measure, ratios, *goals):
    """Give one goal for both databases, or one for each."""
    return _bounded(measure, ratios, goals, "or more", lambda ratio, goal: ratio >= goal)


def at_most(measure, ratios, *goals):
    return _bounded(measure, ratios, goals, "or less", lambda ratio, goal: ratio <= goal)


def _bounded(measure, ratios, goals, side, meets):
    pairs = zip(ratios, goals * len(DATABASES), strict=False)
    cells = [judged(f"{ratio:.2f}x", meets(ratio, goal)) for ratio, goal in pairs]
    return Target(measure, f"{' and '.join(f'{goal}x' for goal in goals)} {side}", cells)


def cost(what, pairs, cost_of):
    """Judge what one request costs each database's large server, against its usual one."""
    ratios = [cost_of(many) / cost_of(few) for few, many in pairs]
    return at_most(f"{what} at ten times the size", ratios, REQUEST_GROWTH)


def growth(what, times, goal, beside=()):
    """Print each operation's times, and return the target that judges the worst of them.

    `times` gives, for each name and then each database, the usual time and that at ten times.
    An operation that only SQLite has gives one pair. Further pairs are shown under `beside`.
    """
    rows = [
        [name, *(f"{_short(few)} and {_short(many)} ({many / few:.1f}x)" for few, many in pairs)]
        for name, pairs in times.items()
    ]
    table([f"{what}, in ms, at the usual size and ten times that", *DATABASES, *beside], rows)
    cells = []
    for place in range(len(DATABASES)):
        measured = {name: pairs[place] for name, pairs in times.items() if pairs[place:]}
        worst, name = max((many / few, name) for name, (few, many) in measured.items())
        cells.append(judged(f"{worst:.2f}x ({name})", worst <= goal))
    return Target(f"{what} at ten times the size, the worst", f"{goal}x or less", cells)


def loads(found):
    """Print the figures of wrk's rounds."""
    rows = [
        [
            load.server.name,
            f"{load.server.tokens:,}",
            load.cores,
            f"{one.per_second:,.0f}",
            *map(_short, (one.p50_ms, one.p99_ms)),
            f"{one.cpu_us:,.0f}",
        ]
        for load, one in found.items()
    ]
    table(["Server", "Tokens", "Cores", "A second", "p50, ms", "p99, ms", "CPU each, µs"], rows)


def targets(rows):
    table(["Measure", "Target", *DATABASES], [[one.measure, one.goal, *one.cells] for one in rows])


def table(head, rows):
    padded = ([*row, *[""] * (len(head) - len(row))] for row in (head, *rows))
    lines = [f"| {' | '.join(row)} |" for row in padded]
    print(lines[0], "|---" * len(head) + "|", *lines[1:], "", sep="\n", flush=True)


def _short(number):
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"
