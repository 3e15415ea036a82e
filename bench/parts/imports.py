"""`authsrv key import` of a random file into an empty database, and `key edit` of those keys."""

import csv
import json
import random

from bench import inputs, report
from bench.timing import once

TITLE = "Import"


def measure(rig):
    many, few = rig.plan.size // 50, rig.plan.size // 1000
    imported, edited = rig.empty_pairs(many), rig.empty_pairs(few)
    files = {store.tokens: _file(store) for store in (*imported[0], *edited[0])}

    def counting(counted, *words):
        def run(store):
            line = (word.format(file=files[store.tokens]) for word in words)
            counts = json.loads(rig.command(store, "key", *line, "--json"))
            assert counts[counted] == store.tokens, counts

        return run

    load = ("import", "{file}", "--confirm", "never", "--daily-limit", "250")
    steps = {
        f"`key import` of {many:,} keys": counting("imported", *load),
        "the same file again": counting("already_here", *load),
    }
    times = once(imported, steps)
    once(edited, {"to fill them": counting("imported", *load)})
    edit = counting("changed", "edit", "--write-limit", "50")
    times |= once(edited, {f"`key edit` of {few:,} keys": edit})
    yield report.growth("An import", times, report.LINEAR)


def _file(store):
    """An agent has two keys on average, and an owner has three agents."""
    file = store.folder / "keys.csv"
    with file.open("w", newline="", encoding="utf-8") as opened:
        rows = csv.writer(opened)
        rows.writerow(["key", "agent_id", "owner", "label", "scope", "agent_name"])
        for _ in range(store.tokens):
            key, agent = f"sk-{random.randbytes(24).hex()}", random.randrange(store.tokens // 2)
            owner, label = f"user{agent // 3}@example.com", inputs.words(2)
            rows.writerow([key, agent, owner, label, "mcp:trade", f"Agent {agent}"])
    return file
