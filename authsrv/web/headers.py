"""Security headers on every reply."""

from flask import Response

from authsrv.web.context import node

# No form-action: Chromium applies it to every redirect after consent, the app's own hops included.
# No Cross-Origin-Opener-Policy: it would cut a sign-in popup off from the app that opened it.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self' data:;"
        " connect-src 'self'; manifest-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def add_headers(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    if node().settings.on_https:
        response.headers["Strict-Transport-Security"] = "max-age=31536000"
    return response
