"""The admin API under /api/v1/admin, for the operator's own backend and login.

A `user` in a path is an id, an identity, or an email or wallet address.
"""

import logging

from flask import Response, url_for
from pydantic import AwareDatetime, StrictInt

from authsrv.core.bodies import Body, LookupText
from authsrv.core.errors import NotFound, about_field
from authsrv.core.revocations import Revocation
from authsrv.domain.accounts import external
from authsrv.domain.accounts.models import User
from authsrv.domain.accounts.step_up import OPERATOR
from authsrv.domain.accounts.users import UNMAILABLE, find_user, lock_user, parse_notice_address
from authsrv.domain.connections import manage
from authsrv.domain.connections.models import Connection
from authsrv.domain.connections.operator_edits import AccessFields, change_access
from authsrv.domain.keys import for_operator
from authsrv.domain.lifecycle import account_lifecycle, personal_data
from authsrv.domain.lifecycle.sign_in import link_for_operator
from authsrv.domain.operator import actions, directory
from authsrv.domain.operator.directory import UserFilter, get_row
from authsrv.domain.operator.records import (
    ConnectionRecord,
    Ended,
    UserRecord,
    WriteRecord,
    describe_connections,
    describe_users,
    describe_writes,
)
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import get_resource, paused_resources
from authsrv.domain.upkeep import commit_and_clean_up, count_covered
from authsrv.domain.writes import trusting
from authsrv.domain.writes.models import Payee, WriteRow
from authsrv.domain.writes.outcomes import Settlement, settle
from authsrv.domain.writes.pausing import pause_writes, resume_writes
from authsrv.web.api.endpoint import Auth, endpoint
from authsrv.web.context import db, download, node, now

log = logging.getLogger(__name__)

endpoint("GET", "/admin/connections", Auth.ADMIN)(directory.list_connections)
endpoint("GET", "/admin/users", Auth.ADMIN)(directory.list_users)
endpoint("GET", "/admin/agents", Auth.ADMIN)(directory.list_agents)
endpoint("GET", "/admin/payees", Auth.ADMIN)(directory.list_payees)
endpoint("GET", "/admin/events", Auth.ADMIN)(directory.list_events)
endpoint("GET", "/admin/writes", Auth.ADMIN)(directory.list_writes)


class MadeKey(ConnectionRecord):
    agent_api_key: str | None
    """Given only here. It is null for a key that was adopted."""


class MadeBootstrapToken(ConnectionRecord):
    bootstrap_token: str


@endpoint("GET", "/admin/connections/<connection_id>", Auth.ADMIN)
def get_connection(connection_id: str, query: UserFilter) -> ConnectionRecord:
    """Show one connection."""
    return _describe(get_row(db(), Connection, connection_id, query))


@endpoint("PATCH", "/admin/connections/<connection_id>", Auth.ADMIN)
def change_connection(
    connection_id: str, query: UserFilter, body: AccessFields
) -> ConnectionRecord:
    """Change a connection's scope or limits. Its owner is told if it can now do more."""
    connection = get_row(db(), Connection, connection_id, query)
    change_access(node(), db(), connection, body)
    return _describe(connection)


@endpoint("DELETE", "/admin/connections/<connection_id>", Auth.ADMIN)
def revoke_connection(connection_id: str, query: UserFilter) -> None:
    """End a connection for good. One that has ended already keeps its reason."""
    connection = get_row(db(), Connection, connection_id, query)
    manage.revoke(db(), connection.user_id, now(), Connection.id == connection_id)


@endpoint("POST", "/admin/keys", Auth.ADMIN, 201)
def make_key(body: for_operator.AdminKeyRequest) -> MadeKey:
    """Make a key for a user's agent, or adopt a secret of yours as one. The owner is told."""
    key, secret = for_operator.make_key(node(), db(), body)
    return MadeKey.from_row(_describe(key), agent_api_key=secret or None)


@endpoint("POST", "/admin/bootstrap-tokens", Auth.ADMIN, 201)
def make_bootstrap_token(body: for_operator.ForAgent) -> MadeBootstrapToken:
    """Make a token that sets a user's agent up for 15 minutes. The owner is told."""
    made, secret = for_operator.make_bootstrap_token(node(), db(), body)
    return MadeBootstrapToken.from_row(_describe(made), bootstrap_token=secret)


def _describe(connection: Connection) -> ConnectionRecord:
    db().flush()
    db().refresh(connection)
    return describe_connections(db(), [connection], now())[0]


class NewIdentity(Body):
    identity: LookupText
    """Such as `external:<subject>`."""


class NewOwner(Body):
    to: LookupText
    """A user who has an account."""


def _named_user(user: str) -> User:
    with about_field("user"):
        return find_user(db(), user)


@endpoint("GET", "/admin/users/<user>", Auth.ADMIN)
def get_user(user: str) -> UserRecord:
    """Look a user up by id, identity, or email or wallet address."""
    return describe_users(db(), [_named_user(user)])[0]


@endpoint("GET", "/admin/users/<user>/export", Auth.ADMIN)
def export_user(user: str) -> Response:
    """Give everything that is stored about a user, as they can download it themselves."""
    chunks = personal_data.export_user(node(), _named_user(user).id)
    return download(chunks, "account.json", "application/json")


@endpoint("POST", "/admin/users/<user>/identities", Auth.ADMIN)
def link_identity(user: str, body: NewIdentity) -> UserRecord:
    """Let an identity sign in to this account. The owner is told."""
    link_for_operator(node(), db(), found := _named_user(user), body.identity)
    return describe_users(db(), [found])[0]


@endpoint("POST", "/admin/users/<user>/revoke", Auth.ADMIN)
def revoke_user(user: str) -> Ended:
    """End all of a user's connections."""
    return _finish(account_lifecycle.revoke_user(db(), _named_user(user), now()))


@endpoint("POST", "/admin/users/<user>/disable", Auth.ADMIN)
def disable_user(user: str) -> Ended:
    """Stop a user from signing in, and end their sessions and connections."""
    return _finish(account_lifecycle.disable_user(db(), _named_user(user), now()))


@endpoint("POST", "/admin/users/<user>/enable", Auth.ADMIN)
def enable_user(user: str) -> None:
    """Let a user sign in again. Their old connections stay ended."""
    account_lifecycle.enable_user(db(), _named_user(user), now())


@endpoint("DELETE", "/admin/users/<user>", Auth.ADMIN)
def delete_user(user: str) -> None:
    """Delete an account for good. Its agents are archived, and can still be transferred."""
    account_lifecycle.delete_user(node(), db(), _named_user(user))


@endpoint("POST", "/admin/agents/<anything:agent_id>/transfer", Auth.ADMIN)
def transfer_agent(agent_id: str, body: NewOwner) -> Ended:
    """Give a local agent to another user, and end its old owner's connections."""
    with about_field("to"):
        new_owner = lock_user(db(), find_user(db(), body.to).id)
    with about_field("agent_id"):
        return Ended(ended=actions.transfer(node(), db(), agent_id, new_owner.id))


@endpoint("POST", "/admin/agents/<anything:agent_id>/pause", Auth.ADMIN)
def pause_agent(agent_id: str) -> None:
    """Refuse an agent's writes until you or its owner resume them."""
    actions.set_agent_paused(node(), db(), agent_id, paused=True)


@endpoint("POST", "/admin/agents/<anything:agent_id>/resume", Auth.ADMIN)
def resume_agent(agent_id: str) -> None:
    """Let an agent's writes run again. Its owner is told."""
    actions.set_agent_paused(node(), db(), agent_id, paused=False)


@endpoint("DELETE", "/admin/payees/<payee_id>", Auth.ADMIN)
def remove_payee(payee_id: str, query: UserFilter) -> None:
    """Stop trusting a payee, so that the next write to it needs its owner's approval."""
    payee = get_row(db(), Payee, payee_id, query)
    trusting.remove_payee(db(), payee.user_id, payee.agent_id, payee_id, now())


def _finish(revocation: Revocation) -> Ended:
    ended = count_covered(db(), revocation)
    commit_and_clean_up(node(), db(), str(revocation.user_id))
    return Ended(ended=ended)


class Servers(Body):
    resource: str | None = None
    """One server's URL. By default, all servers."""


class Paused(Body):
    paused: list[str]
    """The URLs of the servers whose writes are now paused."""


@endpoint("GET", "/admin/pause", Auth.ADMIN)
def get_pause() -> Paused:
    """List the servers whose writes are paused."""
    return Paused(paused=[resource.url for resource in paused_resources(db())])


@endpoint("POST", "/admin/pause", Auth.ADMIN)
def pause(body: Servers) -> Paused:
    """Refuse every write from the next call on, and cancel open approval requests."""
    pause_writes(db(), _named_resource(body), now())
    return get_pause()


@endpoint("POST", "/admin/resume", Auth.ADMIN)
def resume(body: Servers) -> Paused:
    """Let writes run again. An agent that its owner paused stays paused."""
    resume_writes(db(), _named_resource(body), now())
    return get_pause()


def _named_resource(body: Servers) -> Resource | None:
    with about_field("resource"):
        return None if body.resource is None else get_resource(db(), body.resource)


@endpoint("GET", "/admin/writes/<write_id>", Auth.ADMIN)
def get_write(write_id: str, query: UserFilter) -> WriteRecord:
    """Show one write."""
    return describe_writes(db(), [get_row(db(), WriteRow, write_id, query)], now())[0]


@endpoint("POST", "/admin/writes/<write_id>/outcome", Auth.ADMIN)
def settle_write(write_id: str, query: UserFilter, body: Settlement) -> WriteRecord:
    """Settle an `unknown` or `failed` write, once. Its owner is told if less is then counted."""
    write = get_row(db(), WriteRow, write_id, query)
    settle(node(), db(), write, body, OPERATOR)
    return describe_writes(db(), [write], now())[0]


# The operator's login says who signs in and out. web/signin/visits.py has the browser's side.


class Person(Body):
    subject: str | StrictInt
    """Your id for the person. Never give it to another."""


class Login(Person):
    email: str | None = None
    """Where notices go. It joins no account, and is left out if it cannot be mailed."""
    authenticated_at: AwareDatetime | None = None
    """When they last proved who they are, as RFC 3339 or in Unix seconds."""


class AcceptedLogin(Body):
    redirect_to: str
    """Send the browser here. It holds a single-use secret."""


class SignedOut(Body):
    sessions: int
    """How many browsers this signed out."""


@endpoint("POST", "/admin/logins/<challenge>/accept", Auth.LOGIN)
def accept_login(challenge: str, body: Login) -> AcceptedLogin:
    """Say who is signed in at the browser that brought you this `login_challenge`."""
    settings = node().settings
    if not (settings.login_url and settings.offers("external")):
        raise NotFound("No login is handed off here. See AUTHSRV_LOGIN_URL.")
    if (address := parse_notice_address(body.email)) == UNMAILABLE:
        log.warning("A login's email is not an address that can be mailed, and was left out.")
    secret = external.accept_login(
        node(), db(), challenge, str(body.subject), address, body.authenticated_at
    )
    path = url_for("external.callback", login_challenge=challenge, login_verifier=secret)
    return AcceptedLogin(redirect_to=node().url(path))


@endpoint("POST", "/admin/logins/sign-out", Auth.LOGIN)
def sign_person_out(body: Person) -> SignedOut:
    """End a person's browser sessions when they sign out of your product. Connections stay."""
    return SignedOut(sessions=external.sign_out(db(), str(body.subject)))
