"""How long each command takes when it has almost nothing to do."""

import subprocess
import sys
from secrets import token_hex

from bench import report
from bench.data import SQLITE
from bench.report import Target, judged
from bench.rig import HERE
from bench.timing import in_turns, milliseconds
from tests.support.programs import free_port

TITLE = "Each command's start"
HELP_SECONDS = 0.25

# One for each group, and something that it must print. worker.py has `serve`.
COMMANDS = {
    "user --help": "revoke-all",
    "gateway init {upstream}": "ping",
    "check": "ok",
    "pause": "paused",
    "resume": "",
    "resource list": "/mcp",
    "client list": "app_bench",
    "agent list": "Atlas",
    "user list": "ada@example.com",
    "key import {keys}": "Already here: 1",
    "admin-token list": "no admin tokens",
    "sweep": "Ended 0",
    "events": "resource",
    "webhook list": "no webhooks",
    "db upgrade": "revision",
    "manifest check {manifest}": "callable",
}


def measure(rig):
    # `check` calls each resource, so this one must really be served.
    port, upstream = free_port(), rig.upstream()
    store = rig.empty_store(SQLITE, resource=f"http://127.0.0.1:{port}/mcp")
    issuer = rig.authsrv(store, upstream, port=port).url
    keys = store.folder / "keys.csv"
    keys.write_text(f"key,agent_id,owner,agent_name\n{token_hex()},1,ada@example.com,Atlas\n")
    rig.command(store, "key", "import", keys)
    files = {
        "keys": keys,
        "upstream": f"{upstream.url}/mcp",
        "manifest": HERE.parent / "authsrv/demo/manifests/vault.json",
    }

    def command(line, expect):
        words = [word.format(**files) for word in line.split()]
        return lambda: rig.command(store, *words, expect=expect, issuer=issuer)

    quick = {
        "Python alone": lambda: subprocess.run([sys.executable, "-c", ""], check=True),
        "`authsrv --help`": command("--help", "admin-token"),
    }
    others = {f"`authsrv {line}`": command(line, expect) for line, expect in COMMANDS.items()}
    found = in_turns(quick, lambda name: milliseconds(quick[name]), 2 * rig.plan.rounds)
    found |= in_turns(others, lambda name: milliseconds(others[name]), min(rig.plan.rounds, 3))
    report.table(["Command", "ms"], [[name, f"{ms:,.0f}"] for name, ms in found.items()])
    seconds = found["`authsrv --help`"] / 1e3
    cell = judged(f"{seconds:.2f} s", seconds <= HELP_SECONDS)
    yield Target("`authsrv --help`", f"{HELP_SECONDS} s or less", [cell])
