"""The gateway's HTTP client, against upstreams that answer with exactly the bytes given."""

import asyncio
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import replace

import pytest

from authsrv.gateway.upstream import HttpUpstream
from authsrv.guard.http.asgi import Exchange
from authsrv.guard.http.upstream import Delivery
from authsrv.guard.policy.calls import NOBODY
from authsrv.guard.policy.refusals import UpstreamFailed
from tests.support.tls import make_certificate

pytestmark = pytest.mark.anyio

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: 2\r\n\r\nhi"


@asynccontextmanager
async def answering(reply, *, hang_up=False, tls=None):
    """Yields the upstream. `upstream.peers` has the server's end of each connection."""

    async def serve(reader, writer):
        upstream.peers.append(writer)
        while not writer.is_closing() and await reader.read(65536):
            writer.write(reply)
            if hang_up:
                break
        writer.close()

    # Since Python 3.12, `async with` would wait for every connection to be closed.
    with closing(await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)) as server:
        port = server.sockets[0].getsockname()[1]
        upstream = HttpUpstream(f"http{'s' if tls else ''}://127.0.0.1:{port}/mcp", {}, None)
        upstream.peers = []
        async with aclosing(upstream):
            yield upstream
        for peer in upstream.peers:  # from Python 3.12, a server waits for its connections to end
            peer.transport.abort()


def delivery(write_id="", **headers):
    origin = Exchange({"headers": []}, None, None)
    return Delivery("GET", headers, None, replace(NOBODY, write_id=write_id), origin)


async def fetch(upstream, sent=None):
    reply, body = await upstream.send(sent or delivery()), b""
    try:
        while chunk := await reply.read():
            body += chunk
    finally:
        reply.close()
    return body


@pytest.mark.parametrize(
    ("reply", "hang_up", "connections"),
    [
        (SIZED, False, 1),
        (b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + SIZED, False, 1),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\nA: b\r\n\r\n", False, 1),
        (OK + b"Connection: close\r\nContent-Length: 2\r\n\r\nhi", False, 2),
        (b"HTTP/1.0 200 OK\r\n\r\nhi", True, 2),
        (SIZED + OK + b"Content-Length: 5\r\n\r\nstray", False, 2),
    ],
)
async def test_each_caller_gets_its_own_reply_however_it_is_framed(reply, hang_up, connections):
    async with answering(reply, hang_up=hang_up) as upstream:
        assert [await fetch(upstream), await fetch(upstream)] == [b"hi", b"hi"]
        assert len(upstream.peers) == connections


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0\r\n",
        SIZED[:-1],
        OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n",
        OK + b"A: b\r\n" * 200_000 + b"\r\n",
    ],
    ids=["nothing", "not HTTP", "short", "no last chunk", "endless headers"],
)
async def test_a_broken_reply_is_a_failure_of_a_request_that_was_sent(reply):
    async with answering(reply, hang_up=True) as upstream:
        with pytest.raises(UpstreamFailed):
            await fetch(upstream, sent := delivery("write"))
    assert sent.reached


async def test_a_write_never_takes_a_connection_that_may_be_stale():
    async with answering(SIZED) as upstream:
        await fetch(upstream)
        await fetch(upstream, delivery("write"))
        assert len(upstream.peers) == 2


async def test_a_request_is_sent_again_if_its_idle_connection_was_just_closed():
    async with answering(SIZED) as upstream:
        await fetch(upstream)
        upstream.peers[0].close()  # the gateway has not yet heard of this
        assert (await fetch(upstream), len(upstream.peers)) == (b"hi", 2)


async def test_a_stream_that_ends_just_after_its_result_keeps_its_connection():
    async with answering(OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n") as upstream:
        reply = await upstream.send(delivery())
        assert await reply.read() == b"hi"
        reply.close()
        upstream.peers[0].write(b"0\r\n\r\n")
        assert await reply.read() == b""
        (await upstream.send(delivery())).close()
        assert len(upstream.peers) == 1
        await upstream.peers[0].wait_closed()  # this stream did not end, so it was hung up on


async def test_a_value_cannot_add_a_header():
    async with answering(SIZED) as upstream:
        with pytest.raises(UpstreamFailed):
            await fetch(upstream, delivery(session="a\r\nAuthsrv-Agent-Id: other"))
        assert upstream.peers == []


async def test_a_long_reply_is_read_only_as_fast_as_it_is_passed_on():
    size, pieces = 30_000_000, []
    async with answering(OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size)) as upstream:
        reply = await upstream.send(delivery())
        while chunk := await reply.read():
            pieces.append(len(chunk))
            for _ in range(10):  # turns of the loop, in each of which more could be read
                await asyncio.sleep(0)
    assert (sum(pieces), max(pieces) < 512 * 1024) == (size, True)


async def test_an_https_upstream_needs_a_certificate_that_is_trusted(tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path)
    async with answering(SIZED, tls=certificate.server_context()) as upstream:
        with pytest.raises(UpstreamFailed):
            await fetch(upstream, sent := delivery("write"))
        assert not sent.reached
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate.ca_file))
    async with answering(SIZED, tls=certificate.server_context()) as upstream:
        assert await fetch(upstream) == b"hi"
