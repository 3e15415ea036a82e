"""Outbound HTTP, with one deadline for the whole exchange and a cap on the reply's size.

An ordinary client times each read, so a host that sends a byte a second holds a thread for as long
as it likes. Here httpcore speaks HTTP over a stream whose reads get only the time that is left.
Redirects are returned, not followed, and no proxy or credential is taken from the environment.
"""

import base64
import functools
import json
import re
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

import httpcore2
import httpx2

DOCUMENT_BYTES = 64 * 1024
DOCUMENT_SECONDS = 5.0
REPLY_BYTES = 1024 * 1024

_HEADERS = {"Accept": "application/json", "Accept-Encoding": "identity", "User-Agent": "authsrv"}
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


def ask_stranger(url: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> HttpReply:
    """GET or POST to a URL that a stranger chose: https only, and only at a public address."""
    return _exchange(url, body, headers, DOCUMENT_SECONDS, DOCUMENT_BYTES, trusted=False)


def get_json(url: str) -> HttpReply:
    """GET a URL that the operator chose, at any address."""
    return _exchange(url, None, {}, DOCUMENT_SECONDS, REPLY_BYTES, trusted=True)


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
    target, host = _parse(url, trusted)
    sent = {"Host": target.netloc.decode(), **_HEADERS}
    if target.userinfo:
        pair = f"{target.username}:{target.password}".encode()
        sent["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    sent.update(headers)
    try:
        addresses = [a for a in _resolve(host, deadline) if trusted or _is_public(a)]
        if not addresses:
            raise FetchError("it has no public address")
        core_url = httpcore2.URL(
            scheme=target.scheme, host=host, port=target.port, target=target.raw_path
        )
        with closing(_connect(addresses, core_url.origin.port, deadline)) as stream:
            if target.scheme == "https":
                stream = stream.start_tls(_tls(), host, _left(deadline))
            limited = _LimitedStream(stream, deadline, max_bytes + _FRAMING_BYTES)
            with httpcore2.HTTP11Connection(core_url.origin, limited) as http:
                method = "GET" if body is None else "POST"
                response = http.request(method, core_url, headers=[*sent.items()], content=body)
        return _read(response, max_bytes)
    except (TimeoutError, httpcore2.TimeoutException):
        reason = f"no complete reply within {seconds:g} seconds"
    except (FetchError, OSError, httpcore2.NetworkError) as error:
        reason = re.sub(r"^\[Errno -?\d+\] ", "", str(error)) or "the connection was closed"
    except (httpcore2.ProtocolError, TypeError, ValueError, zlib.error) as error:
        # The error's own text may quote the request.
        reason = f"the message was malformed or cut short ({type(error).__name__})"
    raise FetchError(f"{host}: {reason}")


def _parse(text: str, trusted: bool) -> tuple[httpx2.URL, str]:
    try:
        url = httpx2.URL(text)
        host = url.raw_host.decode().encode("idna").decode()  # refuses an empty or overlong label
    except (httpx2.InvalidURL, ValueError):
        raise FetchError("the URL is malformed") from None
    if not trusted and (url.scheme != "https" or url.userinfo):
        raise FetchError("the URL must be https, with no user name or password")
    if url.scheme not in ("http", "https") or not host or (url.port or 0) not in range(65536):
        raise FetchError("the URL is malformed")
    return url, host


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


def _connect(addresses: list[str], port: int, deadline: float) -> httpcore2.NetworkStream:
    """Connect by IP address. A second DNS lookup could give an address that was never checked."""
    dial = httpcore2.SyncBackend().connect_tcp
    for address in addresses[:-1]:
        with suppress(httpcore2.ConnectError, httpcore2.ConnectTimeout):
            return dial(address, port, _left(deadline) / 2)
    return dial(addresses[-1], port, _left(deadline))


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _LimitedStream(httpcore2.NetworkStream):
    """A connection with one deadline and one size limit for all of its reads together."""

    def __init__(self, stream: httpcore2.NetworkStream, deadline: float, max_bytes: int) -> None:
        self._stream, self._deadline, self._bytes_left = stream, deadline, max_bytes

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data = self._stream.read(max_bytes, _left(self._deadline))
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise FetchError("the reply is too large")
        return data

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._stream.write(buffer, _left(self._deadline))

    def close(self) -> None:
        self._stream.close()


def _read(response: httpcore2.Response, max_bytes: int) -> HttpReply:
    headers, body, whole = httpx2.Headers(response.headers), response.content, True
    # We ask for no encoding, but object stores send a file as it was stored.
    if headers.get("Content-Encoding", "").lower() == "gzip":
        gzip = zlib.decompressobj(16 + zlib.MAX_WBITS)
        body = gzip.decompress(body, max_bytes + 1)
        whole = gzip.eof
    if len(body) > max_bytes:
        raise FetchError("the reply is too large")
    if not whole:
        raise FetchError("the reply was cut short")
    return HttpReply(response.status, headers, body)
