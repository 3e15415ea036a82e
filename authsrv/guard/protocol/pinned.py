"""The operator's files, as `serve` read them at start.

A worker that replaces a dead one must run the same rules as the others, even if a file has been
edited since. So `serve` remembers each file that it reads, and hands the bytes to every worker.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from dotenv.parser import Binding, parse_stream

Files = dict[Path, bytes]

_pinned: ContextVar[Files | None] = ContextVar("pinned", default=None)


@contextmanager
def pinning(files: Files) -> Iterator[Files]:
    """Within this block, `read_pinned` answers from `files`, and adds to it what it has to read."""
    before = _pinned.set(files)
    try:
        yield files
    finally:
        _pinned.reset(before)


def read_pinned(path: Path, most: int = -1) -> bytes:
    """Return the file's bytes, or the first `most` of them."""
    files = {} if (pinned := _pinned.get()) is None else pinned
    if path not in files:
        with path.open("rb") as opened:
            files[path] = opened.read(most)
    return files[path]


def dotenv_lines() -> list[Binding]:
    """Return the lines of `.env` as typed. `${x}` is not expanded: it may be in a secret."""
    text = read_pinned(Path(".env")).decode("utf-8-sig")
    return list(parse_stream(io.StringIO(text, newline=None)))


def read_dotenv() -> dict[str, str | None]:
    try:
        return {line.key: line.value for line in dotenv_lines() if line.key}
    except OSError:
        return {}
