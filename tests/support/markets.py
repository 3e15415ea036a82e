"""An agent that changes hands, in each of the places where ownership can be recorded."""

import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from sqlalchemy import select

from authsrv.core.events import Event
from authsrv.domain.accounts.users import user_id_of
from authsrv.domain.agents.agents import create_agent
from authsrv.domain.connections.models import Connection
from authsrv.domain.ownership.erc721 import DEPTH
from tests.support.actors import Resource
from tests.support.backend import ExampleBackend
from tests.support.chain import Key
from tests.support.crowd import add_crowd
from tests.support.site import eventually


class Market:
    """Ada owns `agent_id`, and Bob has an account. `sell` tells authsrv nothing it need not."""

    def open(self, make_site, **settings):
        self.site = make_site(**{**self.settings, **settings})
        self.ada = self._sign_in("ada@example.com")
        self._give_to_ada()
        return self.site

    def bob(self):
        return self._sign_in("bob@example.com")

    def key(self, person=None, **fields):
        return (person or self.ada).create_key(agent_id=self.agent_id, **fields)

    def report_sale(self):
        return self.site.resource.api(f"/agents/{self.agent_id}/recheck")

    def _sign_in(self, email):
        return self.site.sign_in(email)


class OurDatabase(Market):
    def __init__(self):
        self.settings = {}

    def _give_to_ada(self):
        with self.site.node.session.begin() as db:
            ada = user_id_of(db, "email:ada@example.com")
            self.agent_id = create_agent(db, ada, "Atlas", self.site.clock()).agent_id

    def sell(self, to):
        result = self.site.cli("agent", "transfer", self.agent_id, "--to", f"email:{to.email}")
        assert result.exit_code == 0, result.output


class OperatorsApi(Market, ExampleBackend):
    agent_id = "atlas/7"

    @property
    def settings(self):
        return {"agents_url": self.url, "agents_token": self.token}

    def _give_to_ada(self):
        self.sell(self.ada)

    def sell(self, to):
        self.put(self.agent_id, f"email:{to.email}")

    def sell_to_stranger(self, *agent_ids):
        for agent_id in agent_ids:
            self.agents[agent_id] = {"name": "Atlas", "owners": ["email:buyer@example.com"]}

    def open_to_crowd(self, make_site, size, **settings):
        """Instead of `open`; see crowd.py."""
        self.site = make_site(**{**self.settings, **settings})
        add_crowd(self.site.node, self, self.site.resource.client_id, range(size))
        return self.site


class OnChain(Market):
    def __init__(self, chain):
        self.chain, self.registry = chain, chain.erc721()
        self.agent_id = self.registry.agent_id(0)
        self.settings = {"agent_registry": self.registry.name, "rpc_urls": chain.rpc_urls}

    def _sign_in(self, email):
        person = self.site.sign_in(email)
        person.wallet = Key()
        assert person.sign_in_with_wallet(person.wallet, self.chain.id, link=True).is_success
        return person

    def _give_to_ada(self):
        self.registry.mint(self.ada.wallet.address, 0)

    def sell(self, to, blocks=DEPTH):
        self.registry.transfer(to.wallet.address, 0)
        self.chain.mine(blocks)


def state(site, token):
    """What a resource is told: "active", "ended" or "paused"."""
    reply = site.resource.introspect(token)
    if reply.status_code == 503:
        assert reply.json()["error"] == "temporarily_unavailable"
        return "paused"
    assert reply.status_code == 200, reply.text
    return "active" if reply.json()["active"] else "ended"


def endings(site):
    """How many connections have ended for each reason, read without asking any source."""
    with site.node.session() as db:
        return Counter(
            db.scalars(select(Connection.end_reason).where(Connection.end_reason.is_not(None)))
        )


def events(site, kind):
    with site.node.session() as db:
        return db.scalars(select(Event).filter_by(kind=kind)).all()


def restart(site, make_site, **settings):
    """A node with other settings, on the same database and clock."""
    old, new = site.resource, make_site(clock=site.clock, **settings)
    new.resource = Resource(new, old.url, old.client_id, old.client_secret)
    return new


@contextmanager
def late_answer(source):
    """Hold back the source's next answer until the block ends. Yields a wait for that answer."""
    real, first = source.owners, threading.Lock()
    answered, released = threading.Event(), threading.Event()

    def owners(*arguments):
        answers = real(*arguments)
        if first.acquire(blocking=False):
            answered.set()
            released.wait(30)
        return answers

    with mock.patch.object(source, "owners", owners):
        try:
            yield lambda: eventually(answered.is_set)
        finally:
            released.set()
