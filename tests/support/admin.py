"""An operator's backend, calling the admin API."""

import re

from jsonschema import Draft202012Validator

from tests.support.outbox import deliver
from tests.support.smtp import text_of

_documents = []  # it is the same for every site, and slow to generate


class Admin:
    """Every reply is checked against the OpenAPI document."""

    def __init__(self, site, name="backend", *options):
        self.site = site
        self.token = site.records("admin-token", "add", name, *options)["token"]

    def call(self, method, path, body=None, headers=None, **query):
        headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        reply = self.site.http.request(
            method, f"/api/v1/admin{path}", json=body, params=query or None, headers=headers
        )
        self._check(method, reply)
        return reply

    def ok(self, method, path, body=None, **query):
        reply = self.call(method, path, body, **query)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def get(self, path, **query):
        return self.ok("GET", path, **query)

    def post(self, path, **body):
        return self.ok("POST", path, body)

    def _check(self, method, reply):
        if not _documents:
            _documents.append(self.site.http.get("/api/v1/openapi.json").json())
        for path, methods in _documents[0]["paths"].items():
            pattern = "/api/v1" + re.sub(r"{\w+}", "[^/]+", path)
            if method.lower() in methods and re.fullmatch(pattern, reply.url.path):
                responses = methods[method.lower()]["responses"]
                described = responses[str(reply.status_code) if reply.is_success else "default"]
                if reply.content:
                    schema = described["content"]["application/json"]["schema"]
                    components = {"components": _documents[0]["components"]}
                    Draft202012Validator(schema | components).validate(reply.json())


def key_for(owner="ada@example.com", **fields):
    """The body that makes a key, and its agent if that is new."""
    return {"owner": owner, "agent_id": "1042", "agent_name": "Atlas", **fields}


def fault(reply):
    """The status of a refusal, and the field that it names."""
    return reply.status_code, reply.json()["error_description"].partition(":")[0].partition(".")[0]


def mail_to(site, address="ada@example.com"):
    """The text of the mail that the address has been sent since the last call, in any order."""
    deliver(site)
    texts = [text_of(message) for message in site.mailbox.messages if message["To"] == address]
    site.mailbox.clear()
    return texts
