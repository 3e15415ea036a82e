import re
import socket
from contextlib import suppress

import pytest

from authsrv.server import flask_pool, front
from tests.support.marks import sqlite_only
from tests.support.operations import begin_upload, port_of


@pytest.fixture
def site(make_site):
    return make_site(listen=True)


def raw(site, request):
    with socket.create_connection(("127.0.0.1", port_of(site)), 10) as sock:
        with suppress(ConnectionError):  # it may refuse before all is sent
            sock.sendall(request)
        return sock.recv(4096)


def test_the_front_and_flask_introspect_alike(site, ada, app):
    token, auth = app.connect(ada).access, site.resource.auth
    for form, credentials, status in [
        ({"token": token}, auth, 200),
        ({"token": token, "client_id": auth[0], "client_secret": auth[1]}, None, 200),
        ({"token": "unknown"}, auth, 200),
        ({"token": token}, (auth[0], "wrong"), 401),
        ({"token": token}, None, 401),
        ({"token": [token, token]}, auth, 400),
        ({}, auth, 400),
    ]:
        quick = site.http.post("/introspect", data=form, auth=credentials)
        plain = site.flask.test_client().post("/introspect", data=form, auth=credentials)
        assert (quick.status_code, plain.status_code) == (status, status)
        assert quick.json() == plain.json
        for header in ("Cache-Control", "WWW-Authenticate"):
            assert quick.headers.get(header) == plain.headers.get(header)


@sqlite_only
def test_oversized_requests_are_refused_before_they_end(site):
    for path in ("/token", "/introspect", "/login"):
        with begin_upload(site, path, 10**9) as sock:
            sock.sendall(b"x" * 70_000)
            assert sock.recv(4096).startswith(b"HTTP/1.1 413")
    chunked = b"POST /register HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert raw(site, chunked + b"11170\r\n" + b"x" * 70_000).startswith(b"HTTP/1.1 413")
    for endless in (b"GET /", b"GET / HTTP/1.1\r\nX: ", chunked + b"0\r\nTrailer: "):
        assert raw(site, endless + b"x" * 70_000).startswith(b"HTTP/1.1 400")
    whole = raw(site, b"GET /healthz HTTP/1.1\r\nX: %s\r\n\r\n" % (b"x" * 66_000))
    assert whole.endswith(b"headers are too large.")
    assert site.http.post("/token", content=b"x" * 65_536).status_code == 400


@sqlite_only
def test_an_offer_to_upgrade_is_ignored_and_the_body_is_read(site, ada, app):
    form = f"token={app.connect(ada).access}".encode()
    for offer in ("h2c", "websocket"):
        for connection in ("Upgrade, HTTP2-Settings", "close, upgrade"):
            headers = {"Connection": connection, "Upgrade": offer, "HTTP2-Settings": "AAEAAEAA"}
            assert site.http.get("/healthz", headers=headers).status_code == 200
            for body in (form, iter([form[:9], form[9:]])):
                reply = site.http.post(
                    "/introspect", content=body, headers=headers, auth=site.resource.auth
                )
                assert reply.status_code == 200, reply.text
                assert reply.json()["active"]


@sqlite_only
def test_the_body_of_a_request_for_an_upgrade_is_never_taken_for_a_request(site):
    body = b"GET /healthz HTTP/1.1\r\n\r\n"
    head = b"POST /introspect HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n"
    offer = head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    with socket.create_connection(("127.0.0.1", port_of(site)), 10) as sock:
        sock.sendall(offer * 2 + b"GET /nowhere HTTP/1.1\r\nConnection: close\r\n\r\n")
        replies = sock.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"401", b"401", b"404"]
    assert raw(site, b"CONNECT / HTTP/1.1\r\n\r\n" + body).startswith(b"HTTP/1.1 400")


@sqlite_only
def test_bytes_that_no_client_library_would_send_get_no_500(site):
    for target in (b"/login?next=\xff", b"/\xff", b"/%ff%00", b"*", b"http://x", b"//", b"/?%"):
        for headers in (b"Host: x", b"Host: \xff[", b'Cookie: \xff="', b"Content-Length: -1"):
            reply = raw(site, b"GET %s HTTP/1.1\r\n%s\r\n\r\n" % (target, headers))
            assert reply.startswith((b"HTTP/1.1 3", b"HTTP/1.1 4")), (target, headers)


@sqlite_only
def test_a_body_in_chunks_is_read_whole(site):
    parts = [b'{"redirect_uris": ', b'["https://app.example.com/cb"]}']
    headers = {"Content-Type": "application/json"}
    assert site.http.post("/register", content=iter(parts), headers=headers).status_code == 201


@sqlite_only
def test_a_body_that_never_comes_gets_408(site, monkeypatch):
    monkeypatch.setattr(front, "BODY_SECONDS", 0.1)
    with begin_upload(site) as sock:
        assert sock.recv(4096).startswith(b"HTTP/1.1 408")


@sqlite_only
def test_a_swamped_worker_sheds_pages_and_still_introspects(site, monkeypatch):
    monkeypatch.setattr(flask_pool, "MAX_IN_FLASK", 0)
    shed = site.http.get("/login")
    assert (shed.status_code, shed.headers["Retry-After"]) == (503, "5")
    assert site.http.get("/healthz").status_code == 200
    assert not site.resource.accepts("unknown")


@sqlite_only
def test_an_underscore_does_not_pass_for_a_forwarded_header(make_site):
    site = make_site(listen=True, trusted_proxies="127.0.0.1")
    site.add_resource("https://other.example.com/mcp")
    for name, status in (("X-Forwarded-Host", 200), ("X_Forwarded_Host", 404)):
        headers = {name: "other.example.com"}
        reply = site.http.get("/.well-known/oauth-protected-resource", headers=headers)
        assert reply.status_code == status


@sqlite_only
def test_pipelined_posts_are_answered_in_order_and_the_last_may_close(site):
    post = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\n%s\r\n"
    requests = (b"/token", b""), (b"/introspect", b""), (b"/nowhere", b"Connection: close\r\n")
    with socket.create_connection(("127.0.0.1", port_of(site)), 10) as sock:
        sock.sendall(b"".join(post % request for request in requests))
        replies = sock.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+) ", replies) == [b"400", b"401", b"404"]
    assert replies.count(b"\r\ndate: ") == 3


@sqlite_only
def test_a_header_with_a_line_break_is_never_sent(site, monkeypatch):
    monkeypatch.setattr(front, "error_headers", lambda refusal: {"X-Note": "a\r\nX-Added: b"})
    assert b"X-Added" not in raw(site, b"POST /introspect HTTP/1.1\r\nHost: x\r\n\r\n")
