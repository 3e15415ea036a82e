"""Finding the programs that tests need, and running them on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

NODE_MODULES = Path(__file__).parents[1] / "node_modules"


def missing(reason):
    """Skip the test; in CI, where a skip would go unseen, fail it."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(name, *folders):
    """The path of a program in `folders`, among the tests' npm packages, or on the system."""
    search = [*folders, NODE_MODULES / ".bin", *os.get_exec_path(), "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, search)))
    return found or missing(f"{name} is not installed")


def require_node():
    """The path of Node.js, once the packages of tests/package.json are installed."""
    node = require("node")
    if not (NODE_MODULES / ".package-lock.json").exists():
        missing("the npm packages are not installed: run `npm ci --ignore-scripts` in tests/")
    return node


_GIVEN = set()


def free_port():
    """A port that nothing listens on, and that the system gives to nobody else for a minute.

    Closing a connection from this end leaves the port in TIME_WAIT. A server that names it can
    still bind it (SO_REUSEADDR), but one that asks for any port cannot take it first.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        port = listener.getsockname()[1]
    if port in _GIVEN:  # a site that tests share may still have a server registered there
        return free_port()
    _GIVEN.add(port)
    return port


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, *, port, log, env=None, ready=None, seconds=60, stop=signal.SIGTERM, **popen):
    """Run `command` for the length of the block, and yield its `Popen` once `port` answers.

    Output is appended to the file `log`, and `env` is laid over our own environment. `ready`
    replaces the port check for a server that listens before it can serve.
    """
    with open(log, "ab") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            start_new_session=True,
            **popen,
        )
    try:
        deadline = time.monotonic() + seconds
        while not (ready() if ready else answers(port)):
            if process.poll() is not None or time.monotonic() > deadline:
                said = Path(log).read_text(errors="replace")[-4000:]
                raise RuntimeError(f"{command[0]} did not start on port {port}:\n{said}")
            time.sleep(0.02)
        yield process
    finally:
        process.send_signal(stop)
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        # It leads a process group of its own, so this reaches any workers it left behind.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
