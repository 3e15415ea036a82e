"""Logs: one JSON object a line, or one plain line where a person is watching."""

import json
import logging
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import BufferingHandler

from authsrv.core.db.engine import OUTAGES, reason_for

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_EXPLAINING = ("error", "cause", "client_id", "connection_id")  # the fields that a plain line shows


def configure(level: int = logging.INFO) -> None:
    """Set up logging. Other libraries stay at WARNING, as below that they log URLs and tokens."""
    handler = logging.StreamHandler()
    handler.setFormatter(PlainLines() if sys.stderr.isatty() else JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("authsrv", "uvicorn.error"):  # uvicorn's logger reports dead workers
        logging.getLogger(name).setLevel(level)


@contextmanager
def collect_warnings() -> Iterator[list[logging.LogRecord]]:
    """Gather authsrv's warnings and errors, so that a command can print why something failed."""
    handler, log = BufferingHandler(100), logging.getLogger("authsrv")
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


@contextmanager
def logging_failure(work: str, *, quiet: bool = False) -> Iterator[None]:
    """Log why background work failed, and go on. With `quiet`, an outage is not logged."""
    log = logging.getLogger(__name__)
    try:
        yield
    except OUTAGES as error:
        if not quiet:
            log.warning("The %s will be tried again: %s", work, reason_for(error))
    except Exception:
        log.exception("The %s failed", work)


def redact(text: str) -> str:
    """Return the text without email addresses and “quoted names”, which logs must not keep."""
    return re.sub(r"[^\s<>]*@[^\s<>]+", "…@…", re.sub("“.*”", "“…”", text[:500]))


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": _traceback(record) or None,
        }
        return json.dumps({name: value for name, value in entry.items() if value is not None})


class PlainLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        why = [fields[name] for name in _EXPLAINING if name in fields]
        text = " | ".join([_message(record), *why])
        message = "".join(c if c.isprintable() else "?" for c in text)
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():7} {message}"
        if request := request_id.get():
            line += f" [{request}]"
        return "\n  ".join([line, *_traceback(record)])


def _message(record: logging.LogRecord) -> str:
    return record.getMessage().partition("\n")[0]  # libraries quote values on later lines


def _traceback(record: logging.LogRecord) -> list[str]:
    """Return each exception's type and stack, but not its message, which may quote a secret."""
    lines: list[str] = []
    error = record.exc_info[1] if record.exc_info else None
    for _ in range(5):  # a chain of causes can loop
        if error is None:
            break
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
        lines = [*places, type(error).__qualname__, *lines]
        error = error.__cause__ or error.__context__
    return lines
