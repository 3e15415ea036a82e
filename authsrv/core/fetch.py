"""Outbound HTTP, with one deadline for the whole exchange and a cap on the reply's size.

The usual clients time each read, so a host that sends a byte a second holds a thread for as long
as it likes. Here every step gets only the time that is left. Redirects are returned, not followed,
and no proxy or credential is taken from the environment.
"""

import base64
import functools
import io
import json
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from ipaddress import ip_address, ip_network
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

DOCUMENT_BYTES = 64 * 1024
DOCUMENT_SECONDS = 5.0
REPLY_BYTES = 1024 * 1024

_FRAMING_BYTES = 64 * 1024  # allowed on top of a body, for headers and chunk sizes
_GLOBAL_UNICAST = ip_network("2000::/3")
# Tunnels into IPv4 and reserved ranges that `is_global` passes on some versions of Python.
_NOT_PUBLIC = [ip_network(n) for n in ("192.0.0.0/24", "192.88.99.0/24", "2002::/16", "3fff::/20")]


class FetchError(Exception):
    """A request got no usable reply. The message names only the host, as a URL may hold a key."""


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: Mapping[str, str]  # names in any letter case
    body: bytes


def fetch_document(url: str) -> HttpReply:
    """GET a URL that a stranger chose: https only, and only at a public address."""
    return _exchange(url, None, {}, DOCUMENT_SECONDS, DOCUMENT_BYTES, trusted=False)


def post_to_stranger(url: str, body: bytes, headers: Mapping[str, str]) -> HttpReply:
    """POST to a URL that a stranger chose, under the same rules as `fetch_document`."""
    return _exchange(url, body, headers, DOCUMENT_SECONDS, DOCUMENT_BYTES, trusted=False)


def post_json(
    url: str,
    payload: object,
    *,
    headers: Mapping[str, str] | None = None,
    seconds: float = 5.0,
    max_bytes: int = REPLY_BYTES,
) -> HttpReply:
    """POST to a URL that the operator chose, at any address. Userinfo is sent as Basic.

    A payload of bytes is JSON that the caller has encoded, such as a webhook's signed body.
    """
    body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    sent = {"Content-Type": "application/json", **(headers or {})}
    return _exchange(url, body, sent, seconds, max_bytes, trusted=True)


def _exchange(
    url: str,
    body: bytes | None,
    headers: Mapping[str, str],
    seconds: float,
    max_bytes: int,
    *,
    trusted: bool,
) -> HttpReply:
    deadline = time.monotonic() + seconds
    parts, host, port = _parse(url, trusted)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    sent = {"Accept": "application/json", "User-Agent": "authsrv", **_basic(parts), **headers}
    try:
        addresses = [a for a in _resolve(host, deadline) if trusted or _is_public(a)]
        if not addresses:
            raise FetchError("it has no public address")
        sock = _connect(addresses, port, deadline)
        try:
            request = HTTPConnection(host, port)
            if parts.scheme == "https":
                request.default_port = 443
                sock.settimeout(_left(deadline))
                sock = _tls().wrap_socket(sock, server_hostname=host)
            request.sock = sock
            sock.settimeout(_left(deadline))
            method = "GET" if body is None else "POST"
            request.request(method, quote(target, safe="%/?:@!$&'()*+,;=[]"), body, sent)
            return _read(_Wire(sock, deadline, max_bytes + _FRAMING_BYTES), max_bytes)
        finally:
            sock.close()
    except FetchError as error:
        reason = str(error)
    except TimeoutError:
        reason = f"no complete reply within {seconds:g} seconds"
    except OSError as error:
        reason = error.strerror or "the connection was closed"
    except (HTTPException, ValueError, OverflowError, zlib.error) as error:
        reason = f"malformed HTTP ({type(error).__name__})"  # its text may quote the request
    raise FetchError(f"{host}: {reason}")


def _parse(url: str, trusted: bool) -> tuple[SplitResult, str, int]:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise FetchError("the URL is malformed") from None
    if not trusted and (parts.scheme != "https" or "@" in parts.netloc):
        raise FetchError("the URL must be https, with no user name or password")
    if parts.scheme not in ("http", "https") or not host or not url.isprintable():
        raise FetchError("the URL is malformed")
    return parts, host, port


def _basic(parts: SplitResult) -> dict[str, str]:
    if parts.username is None:
        return {}
    pair = unquote(f"{parts.username}:{parts.password or ''}")
    return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _is_public(address: str) -> bool:
    ip = ip_address(address)
    unicast = ip in _GLOBAL_UNICAST if ip.version == 6 else not ip.is_multicast
    return unicast and ip.is_global and not any(ip in network for network in _NOT_PUBLIC)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _resolve(host: str, deadline: float) -> list[str]:
    """Look up the host's addresses on another thread, because the resolver has no timeout."""
    found: Future[list[str]] = Future()

    def look_up() -> None:
        try:
            records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            found.set_result([str(record[4][0]) for record in records])
        except (OSError, ValueError) as error:
            found.set_exception(error)

    threading.Thread(target=look_up, name="resolver", daemon=True).start()
    return found.result(_left(deadline))


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    """Connect by IP address. A second DNS lookup could give an address that was never checked."""
    for address in addresses[:-1]:
        try:
            return socket.create_connection((address, port), _left(deadline) / 2)
        except OSError:
            continue
    return socket.create_connection((addresses[-1], port), _left(deadline))


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Wire(io.RawIOBase):
    """A socket reader with one deadline and one size limit for all of its reads together."""

    def __init__(self, sock: socket.socket, deadline: float, max_bytes: int) -> None:
        self._sock, self._deadline, self._bytes_left = sock, deadline, max_bytes

    def makefile(self, mode: str) -> io.BufferedIOBase:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._sock.settimeout(_left(self._deadline))
        count = self._sock.recv_into(buffer)
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise FetchError("the reply is too large")
        return count


def _read(wire: _Wire, max_bytes: int) -> HttpReply:
    from requests.structures import CaseInsensitiveDict  # slow to import

    response = HTTPResponse(wire)  # type: ignore[arg-type]  # it only calls makefile()
    response.begin()
    body = response.read(max_bytes + 1)
    whole = not response.length
    headers = CaseInsensitiveDict({name: response.getheader(name, "") for name in response.headers})
    # We ask for no encoding, but object stores send a file as it was stored.
    if len(body) <= max_bytes and headers.get("Content-Encoding", "").lower() == "gzip":
        gzip = zlib.decompressobj(16 + zlib.MAX_WBITS)
        body = gzip.decompress(body, max_bytes + 1)
        whole = gzip.eof
    if len(body) > max_bytes:
        raise FetchError("the reply is too large")
    if not whole:
        raise FetchError("the reply was cut short")
    return HttpReply(response.status, headers, body)
