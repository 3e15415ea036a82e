"""Names and routes are faked: whatever address is asked for, only our loopback host is dialled."""

import gzip
import json
import socket
import socketserver
import threading
import traceback
from contextlib import suppress
from http.client import parse_headers

import pytest

from authsrv.core.outbound import fetch
from authsrv.core.outbound.fetch import FetchError, ask_stranger, post_json
from tests.support.tls import make_certificate

PUBLIC = "93.184.216.34"
URL = "https://app.example/client.json"
OK = b"HTTP/1.1 200 OK\r\n"
SYSTEM_TLS = fetch._tls


def reply(body, *headers, status=OK):
    return status + b"\r\n".join([b"Content-Length: %d" % len(body), *headers, b"", body])


class Host(socketserver.ThreadingTCPServer):
    """Sends `answer`, then `drip` over and over until the caller hangs up."""

    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), None)
        self.tls, self.answer, self.drip = tls, reply(b"{}"), b""
        self.addresses, self.unreachable = [PUBLIC], []
        self.lookups, self.dialled, self.requests = [], [], []
        self.hung_up, self.closing = threading.Event(), threading.Event()

    def finish_request(self, sock, address):
        with suppress(OSError), self.tls.wrap_socket(sock, True) if self.tls else sock as wire:
            if self.answer.startswith(b"HTTP"):
                with wire.makefile("rb") as request:
                    line, headers = request.readline().decode().strip(), parse_headers(request)
                    body = request.read(int(headers.get("Content-Length", 0)))
                self.requests.append((line, headers, body))
            wire.sendall(self.answer)
            while self.drip and not self.closing.wait(0.02):
                wire.sendall(self.drip)
        self.hung_up.set()

    def resolve(self, name, port, **options):
        self.lookups.append(name)
        return [(0, 0, 0, "", (address, port)) for address in self.addresses]

    def dial(self, address, timeout, source_address=None):
        self.dialled.append(address)
        if address[0] in self.unreachable:
            raise ConnectionRefusedError(111, "Connection refused")
        sock = socket.socket()
        sock.connect(self.server_address)
        self.handle_request()
        return sock


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"), "app.example")


@pytest.fixture
def host(certificate, monkeypatch):
    with Host(certificate.server_context()) as host:
        monkeypatch.setattr(socket, "getaddrinfo", host.resolve)
        monkeypatch.setattr(socket, "create_connection", host.dial)
        monkeypatch.setattr(fetch, "_tls", certificate.client_context)
        yield host
        host.closing.set()


def test_a_document_is_fetched_from_the_address_that_was_checked(host):
    host.answer = reply(b'{"a": 1}', b"cache-control: public", b"Cache-Control: max-age=60")
    got = ask_stranger("https://app.example/caf\u00e9%20x.json?v=1#top")
    assert (got.status, got.body) == (200, b'{"a": 1}')
    assert got.headers["CACHE-CONTROL"] == "public, max-age=60"
    assert (host.lookups, host.dialled) == (["app.example"], [(PUBLIC, 443)])
    [(line, headers, _)] = host.requests
    assert (line, headers["Host"]) == ("GET /caf%C3%A9%20x.json?v=1 HTTP/1.1", "app.example")


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.0.0.1", "172.16.0.1", "192.168.1.1", "169.254.0.1"),
        *("100.64.0.1", "192.0.0.192", "224.0.0.1", "255.255.255.255"),
        *("::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff0e::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "2001::a00:1"),
    ],
)
def test_an_address_that_is_not_public_is_never_dialled(host, address):
    host.addresses = [address]
    with pytest.raises(FetchError, match="no public address"):
        ask_stranger(URL)
    assert host.dialled == []


def test_the_next_public_address_is_tried_when_one_fails(host):
    host.addresses, host.unreachable = ["2606:2800::1", "10.0.0.1", PUBLIC], ["2606:2800::1"]
    assert ask_stranger(URL).status == 200
    assert host.dialled == [("2606:2800::1", 443), (PUBLIC, 443)]


@pytest.mark.parametrize(
    "url",
    [
        *("", "app.example", "http://app.example/", "ftp://app.example/", "https:///path"),
        *("https://ada:pw@app.example/", "https://app.example:99999/", "https://[::1/"),
        *("https://a..example/", "https://app.example/\r\nX: y", "https://app.example/\ud800"),
    ],
    ids=ascii,
)
def test_a_bad_url_is_refused_before_any_lookup(host, url):
    with pytest.raises(FetchError, match="the URL"):
        ask_stranger(url)
    assert host.lookups == []


def test_a_certificate_for_another_name_is_refused(host):
    with pytest.raises(FetchError, match="Hostname mismatch"):
        ask_stranger("https://other.example/client.json")


def test_a_certificate_from_an_unknown_authority_is_refused(host, monkeypatch):
    monkeypatch.setattr(fetch, "_tls", SYSTEM_TLS)
    with pytest.raises(FetchError, match="certificate verify failed"):
        ask_stranger(URL)


@pytest.mark.parametrize("call", [ask_stranger, lambda url: post_json(url, {})])
def test_a_redirect_is_not_followed(host, call):
    host.answer = reply(b"", b"Location: /next", status=b"HTTP/1.1 307 Moved\r\n")
    assert call(URL).status == 307
    assert len(host.dialled) == 1


def test_proxies_and_netrc_in_the_environment_are_ignored(host, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine app.example login ada password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("https_proxy", "http://proxy.example:3128")
    ask_stranger(URL)
    assert host.dialled == [(PUBLIC, 443)]
    assert "Authorization" not in host.requests[0][1]


@pytest.mark.parametrize(
    "encode",
    [
        reply,
        lambda body: reply(gzip.compress(body), b"Content-Encoding: gzip"),
        lambda body: OK + b"\r\n" + body,
        lambda body: (
            OK + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        ),
    ],
    ids=["length", "gzip", "until closed", "chunked"],
)
def test_a_document_may_hold_64_kib_and_no_more(host, encode):
    host.answer = encode(b"x" * 65536)
    assert ask_stranger(URL).body == b"x" * 65536
    host.answer = encode(b"x" * 65537)
    with pytest.raises(FetchError, match="too large"):
        ask_stranger(URL)


def test_headers_count_against_a_cap_too(host):
    host.answer = reply(b"{}", *[b"X: " + b"x" * 50_000] * 5)
    with pytest.raises(FetchError, match=r"too large|malformed"):
        ask_stranger(URL)


def test_interim_replies_count_against_the_cap(host):
    interim = b"HTTP/1.1 103 Early Hints\r\nX: " + b"x" * 10_000 + b"\r\n\r\n"
    host.answer = interim * 20 + reply(b"{}")
    with pytest.raises(FetchError, match="too large"):
        ask_stranger(URL)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP",
        b"HTTP/1.1 two hundred\r\n\r\n",
        reply(b"12345")[:-1],
        reply(b"not gzip", b"Content-Encoding: gzip"),
        reply(gzip.compress(b"12345", mtime=0)[:-4], b"Content-Encoding: gzip"),
        OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\n12",
    ],
)
def test_a_broken_reply_is_an_error_and_never_part_of_a_document(host, answer):
    host.answer = answer
    with pytest.raises(FetchError, match=r"malformed|cut short"):
        ask_stranger(URL)


@pytest.mark.parametrize(
    "start", [b"\x16\x03\x03\x10\x00", OK + b"X: ", OK + b"\r\n"], ids=["TLS", "headers", "body"]
)
def test_a_dripping_host_is_hung_up_on_at_the_deadline(host, monkeypatch, start):
    monkeypatch.setattr(fetch, "DOCUMENT_SECONDS", 0.3)
    host.answer, host.drip = start, b"x"
    if not start.startswith(OK):
        host.tls = None
    with pytest.raises(FetchError, match=r"within 0\.3 seconds"):
        ask_stranger(URL)
    assert host.hung_up.wait(5)


def test_a_slow_lookup_counts_against_the_deadline(host, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: host.closing.wait() and [])
    with pytest.raises(FetchError, match=r"within 0\.1 seconds"):
        post_json(URL, {}, seconds=0.1)


def test_an_unknown_name_is_an_error(host, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(-2, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(FetchError, match=r"app\.example: Name or service not known"):
        ask_stranger(URL)


def test_the_operators_host_may_be_private_and_plain_http(host):
    host.addresses, host.tls = ["10.0.0.1"], None
    got = post_json("http://:p%40ss@rpc.internal:8545/v1", {"id": 1}, headers={"X-Key": "k"})
    assert (got.status, host.dialled) == (200, [("10.0.0.1", 8545)])
    [(line, headers, body)] = host.requests
    assert (line, json.loads(body)) == ("POST /v1 HTTP/1.1", {"id": 1})
    assert (headers["Host"], headers["Content-Type"]) == ("rpc.internal:8545", "application/json")
    assert (headers["X-Key"], headers["Authorization"]) == ("k", "Basic OnBAc3M=")


def test_the_operators_host_has_a_size_cap(host):
    with pytest.raises(FetchError, match="too large"):
        post_json(URL, {}, max_bytes=1)


@pytest.mark.parametrize(
    ("fault", "port", "token"),
    [
        ({"unreachable": [PUBLIC]}, "443", "t"),
        ({"answer": b"HTTP/1.1 /SECRET\r\n"}, "443", "t"),
        ({}, "SECRET", "t"),
        ({}, "443", "SECRET\n"),
    ],
)
def test_an_error_and_its_traceback_hold_no_key(host, fault, port, token):
    vars(host).update(fault)
    url = f"https://SECRET:SECRET@app.example:{port}/SECRET?key=SECRET"
    with pytest.raises(FetchError) as caught:
        post_json(url, {}, headers={"Authorization": token})
    assert "secret" not in "".join(traceback.format_exception(caught.value)).lower()
