"""Random arguments, results and tool lists through the gateway, each at two sizes."""

import json
import random
from typing import NamedTuple

from bench import inputs, report
from bench.client import Client, mcp_headers
from bench.timing import by_size

TITLE = "The gateway with larger messages"
VARIANTS = 5  # of each message


class Side(NamedTuple):
    client: Client
    tokens: range
    times: int


def measure(rig):
    peer, sides = rig.peer(), []
    for times in (1, 10):
        tools, results = _tools(50 * times), _results(times)
        upstream = rig.upstream(tools, results)
        reads = [*results, *(tool["name"] for tool in tools)]
        ours = [rig.authsrv(store, upstream, reads) for store in rig.stores()]
        proxy = rig.proxy(peer, upstream)
        sides.append([Side(Client(one), range(one.tokens), times) for one in (*ours, proxy)])
    *gateways, proxies = zip(*sides, strict=True)
    rounds = 10 * rig.plan.rounds
    reads = {
        "Arguments of 200 bytes": _calls("ping", 200, "pong"),
        "Arguments of 20 kB": _calls("ping", 20_000, "pong"),
        "A text of 6 kB": _calls("text", 0, "THE END"),
        "A structure of 3 kB, repeated as text": _calls("structure", 0, "THE END"),
        "A text of 100 kB, which the gateway cuts": _calls("long", 0, "THE START"),
        "`tools/list` with 50 tools": _list,
    }
    times = by_size([*gateways, proxies], reads, rounds, warm_up=rounds)
    traders = [
        [one._replace(tokens=one.client.server.store.keys) for one in two] for two in gateways
    ]
    writes = {"An unattended write with arguments of 2 kB": _calls("tip", 2000, "pong")}
    times |= by_size(traders, writes, rounds)
    yield report.growth("A message", times, report.LINEAR, beside=["Node proxy"])


def _calls(tool, size, expect):
    def message(times):
        arguments = {**inputs.document(size * times), "usd": random.randint(1, 20)}
        return _message("tools/call", name=tool, arguments=arguments)

    messages = {times: [message(times) for _ in range(VARIANTS)] for times in (1, 10)}
    return lambda side: _send(side, random.choice(messages[side.times]), expect)


def _list(side):
    _send(side, _message("tools/list"), f'"tool_{50 * side.times - 1}"')


def _message(method, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return json.dumps(message, ensure_ascii=False).encode()


def _send(side, message, expect):
    headers = mcp_headers(random.choice(side.tokens))
    side.client.send("POST", "/mcp", message, expect=expect, **headers)


def _tools(count):
    def schema():
        fields = range(random.randint(1, 8))
        each = ({"type": "string", "description": inputs.words(8)} for _ in fields)
        return {"type": "object", "properties": {f"field_{n}": one for n, one in enumerate(each)}}

    return [
        {"name": f"tool_{number}", "description": inputs.words(30), "inputSchema": schema()}
        for number in range(count)
    ]


def _results(times):
    def text(words):
        return {"content": [{"type": "text", "text": words}]}

    def prose(size):
        return (
            f"THE START {inputs.words(size // 4).encode()[:size].decode(errors='ignore')} THE END"
        )

    structure = inputs.document(3000 * times) | {"last": "THE END"}
    return {
        "text": text(prose(6000 * times)),
        "long": text(prose(100_000 * times)),
        "structure": text(json.dumps(structure, ensure_ascii=False))
        | {"structuredContent": structure},
    }
