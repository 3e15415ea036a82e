"""Apps that publish a metadata document or sign assertions, on a web that dials nothing."""

import json
import secrets

import pytest
from joserfc import jwk, jwt
from requests.structures import CaseInsensitiveDict

from authsrv.core.outbound import fetch
from authsrv.domain.clients.authentication import ASSERTION_TYPE
from tests.support.actors import CALLBACK, App

DOCUMENT = "https://app.example.com/client.json"
KEYS = "https://app.example.com/jwks.json"


class Web:
    """Stands in for `ask_stranger`. A URL that nothing was served at is unreachable."""

    def __init__(self):
        self.replies, self.fetched = {}, []

    def __call__(self, url):
        self.fetched.append(url)
        if url not in self.replies:
            raise fetch.FetchError("the host is down")
        return self.replies[url]

    def serve(self, url, body, status=200, headers=()):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.replies[url] = fetch.HttpReply(status, CaseInsensitiveDict(headers), raw)

    def publish(self, site, url=DOCUMENT, headers=(), **fields):
        published = document(url, **fields)
        self.serve(url, published, headers=headers)
        return App(site, url, published["redirect_uris"][0])


@pytest.fixture(autouse=True)
def web(monkeypatch):
    monkeypatch.setattr(fetch, "ask_stranger", fake := Web())
    return fake


def document(url=DOCUMENT, **fields):
    return {"client_id": url, "client_name": "Chat", "redirect_uris": [CALLBACK], **fields}


def new_key():
    return jwk.ECKey.generate_key(auto_kid=True)


def key_set(*keys):
    return {"keys": [key.as_dict(private=False) for key in keys]}


def assertion(app, key, alg="ES256", **changes):
    """The form fields of `private_key_jwt`. A claim given as None is left out."""
    claims = {
        "iss": app.client_id,
        "sub": app.client_id,
        "aud": app.site.issuer,
        "exp": int(app.site.clock().timestamp()) + 300,
        "jti": secrets.token_hex(),
        **changes,
    }
    given = {name: value for name, value in claims.items() if value is not None}
    signed = jwt.encode({"alg": alg, "kid": key.kid or "1"}, given, key, algorithms=[alg])
    return {"client_assertion_type": ASSERTION_TYPE, "client_assertion": signed}


def tokens_in(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def error_in(reply):
    return reply.status_code, reply.json().get("error")
