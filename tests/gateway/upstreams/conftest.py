"""Other people's MCP servers, each as its own process, and a gateway file that fits them all."""

import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest

from tests.support.programs import NODE_MODULES, free_port, missing, require_node, running

SCRIPTS = Path(__file__).parent
EVERYTHING = NODE_MODULES / "@modelcontextprotocol/server-everything/dist/index.js"
LONG = "trigger-long-running-operation"

READ = {"rule": "read"}
# server-everything's gzip-file-as-resource fetches URLs, so it must stay without a rule.
READS = [
    *(LONG, "await-cancellation", "echo", "get-tiny-image", "get-structured-content"),
    *("toggle-subscriber-updates", "trigger-elicitation-request", "trigger-sampling-request"),
]
WRITES = {
    "get-sum": {"rule": "write", "summary": "Add {b} to {a} dollars", "amount": "a"},
    "pay-slowly": {"rule": "write", "summary": "Pay {steps} dollars", "amount": "steps"},
}
RULES = {
    "rate_limit": "1000/minute",
    "tools": dict.fromkeys(READS, READ) | WRITES,
    "resources": {"*": READ},
    "prompts": {"*": READ},
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def url_of(tmp_path_factory):
    """Give the URL of "everything", or of one such as "mcp1/stateless-json", starting it once."""
    folder = tmp_path_factory.mktemp("upstreams")
    with ExitStack() as stack:
        origin_of = cache(lambda program: stack.enter_context(_running(program, folder)))

        def url_of(upstream):
            program, *transport = upstream.split("/")
            return "/".join([origin_of(program), *transport, "mcp"])

        yield url_of


@pytest.fixture(scope="module")
def gateway_to(authority, url_of):
    """Give the gateway in front of an upstream, starting it once."""
    with ExitStack() as stack:
        yield cache(
            lambda upstream: stack.enter_context(
                authority.gateway({"upstream": url_of(upstream), **RULES})
            )
        )


@contextmanager
def _running(program, folder):
    port = free_port()
    if program == "everything":
        command = [require_node(), "--import", SCRIPTS / "loopback.mjs", EVERYTHING]
        command.append("streamableHttp")
    else:
        environment = Path(sys.prefix, "upstreams", program)
        if not (environment / "installed").exists():
            missing(f"{program} is not installed: run `make test`")
        command = [environment / "bin/python", SCRIPTS / "server.py", program, port]
    env = {"PORT": str(port), "FASTMCP_CHECK_FOR_UPDATES": "off"}
    with running(command, port=port, log=folder / f"{program}.log", env=env):
        yield f"http://127.0.0.1:{port}"
