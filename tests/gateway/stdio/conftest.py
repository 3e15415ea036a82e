"""Calls a `StdioUpstream` as the relay does, or lists agents for a whole gateway."""

import json
import secrets
import subprocess
import sys
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from authsrv.gateway.stdio.process import Program
from authsrv.gateway.stdio.upstream import StdioUpstream
from authsrv.guard.http.own_session import own_session
from authsrv.guard.http.upstream import Delivery
from authsrv.guard.policy.calls import CAPABILITIES_KEY, MODERN, VERSION_KEY, Caller

SMALL = [sys.executable, "-IS", str(Path(__file__).with_name("server.py"))]
SECRET = "sk-live-0123456789abcdef"


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def start(tmp_path, anyio_backend):
    """Gives a running upstream for a command."""

    def mask(text):
        return text.replace(SECRET, "***")

    async def start(command=SMALL, timeout=20):
        upstream = StdioUpstream(Program(command, {"KEY": SECRET}, tmp_path, mask), timeout, "ada")
        stack.push_async_callback(upstream.aclose)
        return upstream

    async with AsyncExitStack() as stack:
        yield start


async def use(upstream, tool, **arguments):
    async with own_session(upstream) as session:
        result = await session.ask("tools/call", {"name": tool, "arguments": arguments})
    return result["structuredContent"]


def is_running(pid):
    listed = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return listed.stdout.strip()[:1] not in ("", "Z")


class Client:
    """One connection's side of the relay. All its requests have the id 1 and the token "mine"."""

    def __init__(self, upstream, name, version="2025-11-25", can=("elicitation",)):
        self.upstream, self.can = upstream, {capability: {} for capability in can}
        self.who = Caller(agent_id=name, scopes=(), credential="key", connection_id=name)
        self.headers = {"mcp-protocol-version": version}
        self.meta = {VERSION_KEY: version, CAPABILITIES_KEY: self.can} if version >= MODERN else {}

    async def greet(self):
        if self.meta:
            self.greeting = await read(await self.request("server/discover"))
            return self
        version = self.headers["mcp-protocol-version"]
        reply = await self.request("initialize", protocolVersion=version, capabilities=self.can)
        self.headers["mcp-session-id"] = reply.header("mcp-session-id")
        self.greeting = await read(reply)
        return self

    async def post(self, write_id="", **message):
        who = replace(self.who, write_id=write_id)
        self.delivery = Delivery("POST", self.headers, {"jsonrpc": "2.0", **message}, who, None)
        return await self.upstream.send(self.delivery)

    async def request(self, method, write_id="", **params):
        params["_meta"] = self.meta | {"progressToken": "mine"}
        return await self.post(write_id, id=1, method=method, params=params)

    async def call(self, tool, write_id="", **arguments):
        return await self.request("tools/call", write_id, name=tool, arguments=arguments)


async def read(reply):
    """The next message of a reply, whether it is a stream or not."""
    return json.loads((await reply.read()).removeprefix(b"event: message\ndata: "))


async def content_of(reply):
    return (await read(reply))["result"]["structuredContent"]


def listing(*names, env=None):
    """The `[agents]` of a file, each with an owner and an account of its own."""
    ids = [f"{name}-{secrets.token_hex(4)}" for name in names]
    return {n: {"owner": f"{n}@example.com", "env": {"ACCOUNT": n, **(env or {})}} for n in ids}


def keys_for(gateway, agents):
    """A key for each agent, which writes unattended up to $100 a day."""
    keys = []
    for agent_id, entry in agents.items():
        gateway.owner = gateway.site.sign_in(entry["owner"])
        agent = SimpleNamespace(agent_id=agent_id)
        keys.append(gateway.connect("key", confirm="never", daily=100, agent_of=agent))
    return keys
