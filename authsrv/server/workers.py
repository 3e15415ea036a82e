"""The processes of `authsrv serve`, and how they stop without losing a call.

On SIGTERM the port closes, so a proxy tries another node. Requests that were already on their way
are still answered, and those in progress get their time. Gateways and their child processes stop
after that.
"""

import asyncio
import gc
import math
import multiprocessing
import os
import signal
import socket
import struct
import sys
import threading
import time
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from authsrv.core import logs
from authsrv.core.node import Node
from authsrv.core.settings import Settings
from authsrv.guard.protocol.pinned import Files, pinning
from authsrv.server.front import Front
from authsrv.server.http import UVICORN

ACCEPT_SECONDS = 0.2  # for the workers to take the connections that the system has queued

_SO_ATTACH_FILTER = 26
_DROP_SYN = (  # a socket filter, in classic BPF
    (0x30, 0, 0, 13),  # load the flags of the TCP header
    (0x45, 0, 1, 0x02),  # if SYN is set,
    (0x06, 0, 0, 0),  # drop the packet,
    (0x06, 0, 0, 0xFFFFFFFF),  # and otherwise keep it
)


@dataclass(frozen=True)
class Launch:
    """What `serve` read at start. Every worker is built from this, however late it starts."""

    settings: Settings
    gateways: tuple[Path, ...]
    files: Files

    def __call__(self) -> Front:
        logs.configure()
        if parent := multiprocessing.parent_process():
            threading.Thread(target=_stop_after, args=(parent,), daemon=True).start()
        with pinning(self.files):
            front = Front(Node(self.settings), gateways=self.gateways)
        # What is loaded by now stays for good. Scanning it for garbage would take most of the time
        # of parsing a large message.
        gc.freeze()
        gc.set_threshold(20_000)  # so that a large message is usually freed before it is scanned
        return front


def grace_seconds(timeouts: Iterable[float]) -> int:
    """Return how long requests in progress get at a stop: enough for the slowest gateway."""
    return math.ceil(max([15, *timeouts])) + 5


def run(launch: Launch, host: str, port: int, workers: int, grace: int) -> None:
    options = {**UVICORN, "timeout_graceful_shutdown": grace}
    config = uvicorn.Config(launch, host, port, factory=True, workers=workers, **options)
    with suppress(KeyboardInterrupt):
        if workers > 1:
            _Parent(config, [config.bind_socket()]).run()
            return
        (server := _OnlyWorker(config)).run()
        if not server.started:
            raise SystemExit(STARTUP_FAILURE)


class _OnlyWorker(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _queue_no_more(sock for server in self.servers for sock in server.sockets)
        await asyncio.sleep(ACCEPT_SECONDS)
        await super().shutdown(sockets)


class _Parent(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # While the parent also holds a worker's end of their pipe, a worker that dies during a
        # health check looks like a slow one, and is not replaced until the check times out.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        _queue_no_more(self.sockets)
        time.sleep(ACCEPT_SECONDS)
        # While the parent holds the socket, the system accepts connections that nobody will serve.
        for sock in self.sockets:
            sock.close()
        super().terminate_all()


def _queue_no_more(listeners: Iterable[socket.socket]) -> None:
    """Have Linux ignore new connections, so that the queue is empty when the port closes.

    Closing a port resets the connections in its queue, on which a proxy has already sent requests.
    An ignored one is tried again a second later and refused, which is safe to send elsewhere.
    """
    program = array("B", b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
    its_length_and_address = struct.pack("HP", len(_DROP_SYN), program.buffer_info()[0])
    for listener in listeners if sys.platform == "linux" else ():
        with suppress(OSError):  # some sandboxes have no socket filters
            listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, its_length_and_address)


def _stop_after(parent: BaseProcess) -> None:
    """Stop this worker if its parent is killed. An orphan would keep the port from a new node."""
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
