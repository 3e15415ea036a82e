"""Those who talk to authsrv over HTTP: a person's browser, an app, and an MCP server."""

import html
import re
import secrets
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from authlib.oauth2.rfc7636 import create_s256_code_challenge

from tests.support.forms import read_form
from tests.support.smtp import text_of

CALLBACK = "https://app.example.com/callback"


def words(reply):
    """A page's text, as a reader sees it."""
    text = re.sub(r"</?(bdi|strong|a|time|code|span)\b[^>]*>", "", reply.text)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", text)).split())


def query_of(url):
    return dict(parse_qsl(urlsplit(str(url)).query))


def answer_in(reply):
    """What a redirect tells the app."""
    assert reply.is_redirect, words(reply)
    return query_of(reply.headers["Location"])


def code_in(message):
    return re.search(r"\b\d{8}\b", text_of(message))[0]


def secret_in(page):
    """The key or bootstrap token that a page shows."""
    assert page.status_code == 200, words(page)
    return re.search(r'<pre id="secret">([\w-]+)', page.text)[1]


def _given(fields):
    return {name: value for name, value in fields.items() if value is not None}


class Person:
    """A browser without JavaScript. It follows redirects until one leaves the site."""

    def __init__(self, site):
        self.site = site
        self.http = site.new_http(headers={"Accept": "text/html"})
        self.email = self.csrf_token = None

    def get(self, url, **query):
        return self._follow(self.http.get(url, params=_given(query) or None))

    def post(self, url, **fields):
        form = {"csrf_token": self.csrf(), **fields}
        return self._follow(self.http.post(url, data=_given(form)))

    def form(self, page, button):
        """The form on `page` that has this button, filled in as the page has it."""
        return read_form(self, page, button)

    def post_json(self, url, **body):
        return self.http.post(url, json=body, headers={"X-CSRFToken": self.csrf()})

    def csrf(self):
        if self.csrf_token is None:
            self.get("/account")
        return self.csrf_token

    def ask_for_code(self, email, **query):
        """The page that takes the code, and the code."""
        page = self.post(
            str(self.http.base_url.join("/login").copy_merge_params(query)), email=email
        )
        assert page.status_code == 200, words(page)
        return page, code_in(self.site.mailbox.wait_for(email, containing="Your code is"))

    def sign_in(self, email=None, **query):
        """Also signs in afresh. With `link=1`, links the address instead."""
        self.email = self.email if "link" in query else email or self.email
        page, code = self.ask_for_code(email or self.email, **query)
        self.csrf_token, token = None, self.csrf_token  # signing in replaces it
        return self._follow(self.http.post(page.url, data={"code": code, "csrf_token": token}))

    def sign_in_with_wallet(self, signer, chain_id=1, link=False):
        query = "?link=1" if link else ""
        asked = self.post_json(
            f"/login/wallet/challenge{query}", address=signer.address, chain_id=chain_id
        )
        assert asked.status_code == 200, asked.text
        challenge = asked.json()
        signature = signer.sign(challenge["message"])
        reply = self.post_json(
            f"/login/wallet/verify{query}",
            challenge_id=challenge["challenge_id"],
            signature=signature,
        )
        self.csrf_token = None
        return reply

    def approve(self, consent_page, **fields):
        """Press Allow. Without `agent_id`, for a new agent."""
        form = {"decision": "allow", "agent_id": "new", "agent_name": "Atlas", "scope": "mcp:read"}
        return self.post(consent_page.url, **{**form, **fields})

    def create_key(self, resource=None, **fields):
        resource = resource or self.site.resource
        form = {"label": "Script", "agent_id": "new", "agent_name": "Atlas", **fields}
        return secret_in(self.post(f"/keys/new?resource={resource.client_id}", **form))

    def create_bootstrap_token(self, agent_id):
        form = self.get("/keys/new").text
        ceiling = re.search(r'name="ceiling" value="(.*?)"', form)[1]
        return secret_in(self.post("/keys/bootstrap", agent_id=agent_id, ceiling=ceiling))

    def _follow(self, reply):
        while reply.is_redirect and reply.headers["Location"].startswith("/"):
            reply = self.http.get(reply.headers["Location"])
        if found := re.search(r'(?:name="csrf_token" value|data-csrf)="([^"]+)"', reply.text):
            self.csrf_token = found[1]
        return reply


@dataclass
class Connected:
    """An app's tokens, and what the resource learns from them."""

    access: str
    refresh: str
    id: str
    agent_id: str


class App:
    """An OAuth client. In any request, a field given as None is left out."""

    def __init__(self, site, client_id, redirect_uri=CALLBACK, secret=None):
        self.site, self.client_id, self.redirect_uri, self.secret = (
            site,
            client_id,
            redirect_uri,
            secret,
        )
        self.verifier = secrets.token_urlsafe(32)

    @classmethod
    def register(cls, site, **metadata):
        usual = {
            "client_name": "Chat",
            "redirect_uris": [CALLBACK],
            "token_endpoint_auth_method": "none",
        }
        reply = site.http.post("/register", json={**usual, **metadata})
        assert reply.status_code == 201, reply.text
        client = reply.json()
        return cls(
            site, client["client_id"], client["redirect_uris"][0], client.get("client_secret")
        )

    def request(self, **changes):
        """The query of an authorization request."""
        usual = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": self.redirect_uri,
            "state": "the state",
            "code_challenge": create_s256_code_challenge(self.verifier),
            "code_challenge_method": "S256",
            "resource": self.site.resource and self.site.resource.url,
        }
        return _given({**usual, **changes})

    def authorize(self, person, **changes):
        return person.get("/authorize", **self.request(**changes))

    def get_code(self, person, **consent):
        return answer_in(person.approve(self.authorize(person), **consent))["code"]

    def post(self, path, auth=None, **fields):
        form = {"client_id": self.client_id, "client_secret": self.secret, **fields}
        return self.site.http.post(path, data=_given(form), auth=auth)

    def redeem(self, code, **changes):
        usual = {"code": code, "code_verifier": self.verifier, "redirect_uri": self.redirect_uri}
        return self.post("/token", **{"grant_type": "authorization_code", **usual, **changes})

    def refresh(self, token, **changes):
        return self.post(
            "/token", **{"grant_type": "refresh_token", "refresh_token": token, **changes}
        )

    def connect(self, person, **consent):
        reply = self.redeem(self.get_code(person, **consent))
        assert reply.status_code == 200, reply.text
        tokens = reply.json()
        claims = self.site.resource.introspect(tokens["access_token"]).json()
        return Connected(
            tokens["access_token"],
            tokens["refresh_token"],
            claims["connection_id"],
            claims["agent_id"],
        )


@dataclass
class Resource:
    """An MCP server, with its credentials."""

    site: object
    url: str
    client_id: str
    client_secret: str

    @property
    def auth(self):
        return (self.client_id, self.client_secret)

    def introspect(self, token):
        return self.site.http.post("/introspect", data={"token": token}, auth=self.auth)

    def accepts(self, token):
        reply = self.introspect(token)
        assert reply.status_code == 200, reply.text
        return reply.json()["active"]

    def api(self, path, method="POST", **body):
        return self.site.http.request(method, f"/api/v1{path}", json=body, auth=self.auth)

    def declare_writes(self, *tools):
        reply = self.api("/writes/declaration", "PUT", tools=tools or ["place_order"])
        assert reply.status_code == 204, reply.text

    def write(self, token, amount="10", **changes):
        usual = {"tool": "place_order", "arguments": {"symbol": "ETH"}, "summary": "Buy ETH"}
        return self.api("/writes", token=token, amount_usd=amount, **{**usual, **changes})
