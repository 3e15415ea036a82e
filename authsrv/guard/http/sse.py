"""Server-sent events (HTML §9.2), read piece by piece as they arrive."""

from collections.abc import Iterator
from dataclasses import dataclass

MAX_MESSAGE_BYTES = 32 * 1024 * 1024  # for one event, or one JSON reply


@dataclass(slots=True)
class StreamEvent:
    """With no data it only keeps the stream alive, or gives the client a place to resume from."""

    data: bytes = b""
    id: str | None = None
    retry: bytes | None = None

    def encode(self) -> bytes:
        """`data` must be one line."""
        fields = b"" if self.id is None else b"id: %s\n" % self.id.encode()
        fields += b"" if self.retry is None else b"retry: %s\n" % self.retry
        if self.data:
            return b"event: message\n%sdata: %s\n\n" % (fields, self.data)
        return fields + b"data: \n\n" if fields else b": keep-alive\n\n"


class EventReader:
    def __init__(self) -> None:
        self._line = bytearray()
        self._fields: dict[bytes, bytes] = {}
        self._data = bytearray()
        self._after_cr = False

    @property
    def size(self) -> int:
        """How many bytes of an unfinished event it holds."""
        return len(self._line) + len(self._data)

    def feed(self, chunk: bytes) -> Iterator[StreamEvent]:
        """Yield the events that this chunk completes. Raise `ValueError` if one is too large."""
        rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        for piece in rest.splitlines(keepends=True):
            self._line += piece.rstrip(b"\r\n")
            if self.size > MAX_MESSAGE_BYTES:
                raise ValueError(f"an event is over {MAX_MESSAGE_BYTES // 2**20} MiB")
            if piece.endswith((b"\r", b"\n")) and (event := self._end_line()):
                yield event

    def _end_line(self) -> StreamEvent | None:
        line, self._line = bytes(self._line).removeprefix(b"\xef\xbb\xbf"), bytearray()
        name, _, value = line.partition(b":")
        if line and not name:
            return StreamEvent()  # a comment
        if name == b"data":
            self._data += value + b"\n"
        elif name in (b"id", b"retry", b"event"):
            self._fields[name] = value.removeprefix(b" ")
        if line or not (self._fields or self._data):
            return None
        fields, data = self._fields, bytes(self._data).strip()
        self._fields, self._data = {}, bytearray()
        given, retry = fields.get(b"id"), fields.get(b"retry", b"")
        return StreamEvent(
            data if fields.get(b"event", b"") in (b"", b"message") else b"",
            given.decode(errors="replace") if given else None,
            retry if retry.isdigit() else None,
        )
