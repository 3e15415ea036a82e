"""A child process that exchanges JSON-RPC messages, one a line, and never outlives authsrv."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from authsrv.guard.http.sse import MAX_MESSAGE_BYTES
from authsrv.guard.http.upstream import MAX_REPLY_VALUES
from authsrv.guard.protocol import exact_json

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR")
_STDIN, _STDOUT, _STDERR = range(3)
_FLOOD_BYTES, _FLOOD_BYTES_PER_SECOND = 4096, 1_000_000
_KEPT_BYTES, _LONGEST_SECRET, _SHOWN_CHARACTERS = 16 * 1024, 8 * 1024, 2000

# A response that is too large to parse still names its call, at its start or in its last bytes.
_ID_FIRST = re.compile(
    rb'\{(?:"jsonrpc": ?"2\.0", ?)?"id": ?(\d{1,18}), ?"(?:result|error|jsonrpc)"'
)
_ID_LAST = re.compile(rb'"id": ?(\d{1,18})(?:, ?"jsonrpc": ?"2\.0")?\}\s*$')
_END_BYTES = 100

# A shell beside each child reads the child's process group, then waits for its own input to end.
# That happens when authsrv closes it, or dies in any way. The group then has a second to exit,
# and another after SIGTERM. Signalling the group also reaches what `npx` or `uvx` has started.
_WATCHDOG = """
read group || exit
read nothing
for signal in TERM KILL; do
    for tenth in 0 1 2 3 4 5 6 7 8 9; do kill -0 -$group || exit; sleep 0.1; done
    kill -$signal -$group
done
"""


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    mask: Callable[[str], str]  # hides the secrets in text for the log


class Process(asyncio.SubprocessProtocol):
    def __init__(
        self,
        program: Program,
        on_message: Callable[[exact_json.Json], None],
        on_fault: Callable[[str], None],
        on_end: Callable[[str], None],
    ) -> None:
        """`on_end` is told why the process is of no more use, perhaps more than once."""
        self._program = program
        self._on_message, self._on_fault, self._on_end = on_message, on_fault, on_end
        self._loop = asyncio.get_running_loop()
        self._watchdog: asyncio.subprocess.Process | None = None
        self._child: asyncio.SubprocessTransport | None = None
        self._line = bytearray()
        self._text = {_STDERR: bytearray(), _STDOUT: bytearray()}  # the end of what was no message

    async def start(self) -> None:
        self._watchdog = await asyncio.create_subprocess_shell(
            _WATCHDOG,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
        )
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        await self._loop.subprocess_exec(
            lambda: self,
            *self._program.command,
            env={**env, **self._program.env},
            cwd=self._program.cwd,
            start_new_session=True,
        )

    async def stop(self) -> None:
        if self._child and (stdin := self._child.get_pipe_transport(_STDIN)):
            stdin.close()
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.close()
            await self._watchdog.wait()
        if self._child:
            self._child.close()

    def write(self, message: exact_json.Json) -> bool:
        """Return False, having sent nothing, if the child has closed its input or is far behind."""
        assert self._child
        stdin = cast(asyncio.WriteTransport, self._child.get_pipe_transport(_STDIN))
        if stdin.is_closing() or stdin.get_write_buffer_size() > MAX_MESSAGE_BYTES:
            return False
        stdin.write(exact_json.encode({"jsonrpc": "2.0", **message}) + b"\n")
        return True

    def last_words(self) -> str:
        """Return sentences for the log, on one line, with the end of what the child has printed."""
        leads = {_STDERR: "Its standard error ends", _STDOUT: "It printed this, which is not MCP"}
        shown = {fd: self._masked_end(text) for fd, text in self._text.items() if text}
        return "".join(f" {leads[fd]}: {text}" for fd, text in shown.items() if text)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._child = cast(asyncio.SubprocessTransport, transport)
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.write(b"%d\n" % self._child.get_pid())

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if text := self._take_messages(data) if fd == _STDOUT else data:
            self._text[fd] += text
            del self._text[fd][:-_KEPT_BYTES]
        if len(text) > _FLOOD_BYTES and self._child:  # it must not keep the event loop busy
            pipe = cast(asyncio.ReadTransport, self._child.get_pipe_transport(fd))
            pipe.pause_reading()
            self._loop.call_later(len(text) / _FLOOD_BYTES_PER_SECOND, pipe.resume_reading)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != _STDERR:
            self.process_exited()

    def process_exited(self) -> None:
        # Its last output may still be on its way. The pipes stay open if a grandchild has them.
        self._loop.call_later(0.5, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        status = self._child.get_returncode() if self._child else None
        if status is None:
            self._on_end("closed its standard input or output")
        else:
            self._on_end(f"died of signal {-status}" if status < 0 else f"exited with {status}")

    def _take_messages(self, data: bytes) -> bytes:
        """Pass on the messages, and return the other lines: many servers print a banner or logs."""
        self._line += data
        if b"\n" not in data:
            del self._line[MAX_MESSAGE_BYTES:-_END_BYTES]
            return b""
        *lines, self._line = self._line.split(b"\n")
        others = []
        for line in map(bytes, lines):
            if _is_too_large(line):
                self._on_fault("printed a line that is too large")
                if found := _ID_FIRST.match(line) or _ID_LAST.search(line[-_END_BYTES:]):
                    self._on_message({"id": int(found[1])})  # with no result, its call fails
            elif message := _message_in(line):
                self._on_message(message)
            else:
                others.append(line + b"\n")
        return b"".join(others)

    def _masked_end(self, kept: bytearray) -> str:
        """A mask finds only whole secrets, so leave out any part of one at either end."""
        text = self._program.mask(kept.decode(errors="replace"))
        if len(kept) >= _KEPT_BYTES:
            text = text[_LONGEST_SECRET:]
        for value in self._program.env.values():
            starts = (value[:length] for length in range(len(value) - 1, 3, -1))
            text = text.removesuffix(next(filter(text.endswith, starts), ""))
        lines = (line.strip() for line in text[-_SHOWN_CHARACTERS:].splitlines())
        return " | ".join(filter(None, lines))


def _is_too_large(line: bytes) -> bool:
    try:
        exact_json.count_values(line, MAX_REPLY_VALUES)
    except ValueError:
        return True
    return len(line) > MAX_MESSAGE_BYTES


def _message_in(line: bytes) -> exact_json.Json:
    if b'"jsonrpc"' in line:
        with suppress(ValueError):
            message = exact_json.as_object(exact_json.parse(line))
            if isinstance(message.get("method", message.get("id")), str | int):
                return message
    return {}
