"""Call a WSGI application (PEP 3333) with a request that has been read in full.

General bridges such as a2wsgi stream, so each request crosses between threads several times.
Most of our bodies are small, and buffering them lets a request cross once. Only a download, which
states no length, is handed back to be read piece by piece.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from io import BytesIO
from typing import Any
from wsgiref.types import WSGIApplication, WSGIEnvironment

Reply = tuple[int, list[tuple[str, str]], bytes | Iterable[bytes]]


def call_wsgi(
    app: WSGIApplication, scope: Mapping[str, Any], body: bytes, extra: WSGIEnvironment
) -> Reply:
    """Return the status, the headers and the body. Call `close_body` on one that is not bytes."""
    code, fields, output = 500, [], BytesIO()

    def start_response(
        status: str, headers: list[tuple[str, str]], _error: object = None
    ) -> Callable[[bytes], int]:
        nonlocal code, fields
        code, fields = int(status[:3]), headers
        return output.write

    chunks = app(_environ(scope, body) | extra, start_response)
    if code == 200 and all(name.lower() != "content-length" for name, _ in fields):
        return code, fields, chunks
    try:
        output.writelines(chunks)
    finally:
        close_body(chunks)
    return code, fields, output.getvalue()


def close_body(chunks: Iterable[bytes]) -> None:
    if hasattr(chunks, "close"):
        chunks.close()


def _environ(scope: Mapping[str, Any], body: bytes) -> WSGIEnvironment:
    headers: dict[str, str] = {}
    for name, value in scope["headers"]:
        # WSGI would read X_Forwarded_For, which a proxy may pass on, as X-Forwarded-For.
        if b"_" in name or name in (b"content-length", b"transfer-encoding"):
            continue
        key = name.decode("latin-1").upper().replace("-", "_")
        key, text = key if key == "CONTENT_TYPE" else f"HTTP_{key}", value.decode("latin-1")
        separator = "; " if name == b"cookie" else ","
        headers[key] = headers[key] + separator + text if key in headers else text
    host, port = scope.get("server") or ("localhost", 80)
    return headers | {
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": "",
        "PATH_INFO": scope["path"].encode().decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "CONTENT_LENGTH": str(len(body)),
        "SERVER_NAME": host,
        "SERVER_PORT": str(port or 0),
        "SERVER_PROTOCOL": f"HTTP/{scope['http_version']}",
        "REMOTE_ADDR": scope["client"][0] if scope.get("client") else "",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope.get("scheme", "http"),
        "wsgi.input": BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }
