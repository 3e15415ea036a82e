"""A new person connects a new app: from registering it to its first introspection."""

import itertools

import httpx2

from bench import data, inputs, report
from bench.timing import by_size
from tests.support.actors import App, Person, Resource, answer_in, query_of
from tests.support.smtp import Mailbox

TITLE = "Connecting an app"

_people = itertools.count()


class Site:
    """What the tests' actors need to know of a server."""

    def __init__(self, rig, store, mailbox):
        self.mailbox = mailbox
        self._url = rig.authsrv(store, smtp_url=mailbox.url, mail_from="auth@example.com").url
        self.http = self.new_http()
        self.resource = Resource(self, data.RESOURCE, *store.credentials)

    def new_http(self, **options):
        # There is no TLS here, and loading the usual certificates would take longer than a page.
        return httpx2.Client(base_url=self._url, trust_env=False, verify=False, **options)


def measure(rig):
    with Mailbox() as mailbox:
        pairs = rig.pairs(lambda store: Site(rig, store, mailbox))
        flows = {"a new person and app": _connect}
        times = by_size(pairs, flows, 3 * rig.plan.rounds)
    yield report.growth("A whole connect flow", times, report.REQUEST_GROWTH)


def _connect(site):
    app, person = App.register(site, client_name=inputs.words(2)), Person(site)
    with person.http:
        sign_in_page = app.authorize(person)
        consent = person.sign_in(f"new{next(_people)}@example.org", **query_of(sign_in_page.url))
        code = answer_in(person.approve(consent, agent_name=inputs.words(2)))["code"]
    assert site.resource.accepts(app.redeem(code).json()["access_token"])
