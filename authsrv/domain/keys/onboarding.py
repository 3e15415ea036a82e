"""A new agent and its key, for someone who proves an identity without a browser.

The proof may pass through a model, so it opens no session and gives no access to existing agents.
"""

import re
import secrets
from dataclasses import replace
from datetime import timedelta

from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.db.engine import lock
from authsrv.core.errors import Forbidden, Unavailable
from authsrv.core.events import Actor
from authsrv.core.node import Node
from authsrv.core.rate_limits import RateLimit, Requester, relayed
from authsrv.domain.accounts import verification
from authsrv.domain.accounts.challenges import LIFETIME, Binding, InvalidChallenge, Purpose, unspend
from authsrv.domain.accounts.models import Challenge
from authsrv.domain.accounts.step_up import Assurance
from authsrv.domain.accounts.users import Proof, get_or_create_user, identity_names, lock_user
from authsrv.domain.accounts.verification import ChallengeRequest
from authsrv.domain.agents.agents import AgentListing, OwnedAgent, parse_agent_name, record_creation
from authsrv.domain.agents.models import Agent
from authsrv.domain.connections.issue import Grant, notify_about, require_for_grant
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.keys.minting import (
    BOOTSTRAP_LABEL,
    BOOTSTRAP_LIFETIME,
    BOOTSTRAP_MINUTES,
    mint_bootstrap,
    mint_key,
)
from authsrv.domain.ownership import picker
from authsrv.domain.ownership.sources import sources_of
from authsrv.domain.resources.models import Confirm, Resource
from authsrv.domain.resources.resources import all_resources, resolve_resource
from authsrv.guard.protocol.write_fields import dollars

BINDING = Binding(Purpose.ONBOARD)
KEY_LABEL = "Onboarding key"
NOT_OFFERED = "This server does not offer onboarding. Sign in with a browser instead."
STARTS = RateLimit("onboarding requests", 60, timedelta(hours=1))
STARTS_BY_RESOURCE = RateLimit("onboarding requests", 60, timedelta(minutes=1))


class Start(Body):
    agent_name: str | None = None
    resource: str | None = None
    """The MCP server's URL. Needed only if several offer onboarding and no resource is calling."""
    caller_address: str | None = None
    """The IP address that a resource got this call from, for rate limits. Ignored from others."""


class EmailStart(Start):
    email: str


class WalletStart(Start):
    address: str
    chain_id: int


class Started(Body):
    challenge_id: str
    expires_in: int = int(LIFETIME.total_seconds())
    message: str | None = None
    """For a wallet: the text to sign with `personal_sign`."""


class EmailAnswer(Body):
    challenge_id: str
    code: str


class WalletAnswer(Body):
    challenge_id: str
    signature: str


class Onboarded(Body):
    agent_id: str
    agent_name: str
    agent_api_key: str
    """Given once."""
    scope: str
    bootstrap_token: str
    bootstrap_expires_in: int = int(BOOTSTRAP_LIFETIME.total_seconds())


def start_email_onboarding(
    node: Node, db: Session, resource_id: str | None, requester: Requester, body: EmailStart
) -> Started:
    """Mail a code that says what it grants."""
    request = _request_for(node, db, resource_id, body)
    limited = _rate_limit(resource_id, requester, body)
    return Started(challenge_id=verification.send_code(node, db, request, body.email, *limited).id)


def start_wallet_onboarding(
    node: Node, db: Session, resource_id: str | None, requester: Requester, body: WalletStart
) -> Started:
    """Write a message that says what signing it grants."""
    request = _request_for(node, db, resource_id, body)
    rate_limit, requester = _rate_limit(resource_id, requester, body)
    rate_limit.spend(db, requester, node.clock())
    challenge = verification.write_message(node, db, request, body.address, body.chain_id)
    return Started(challenge_id=challenge.id, message=challenge.expected)


def complete_email_onboarding(node: Node, db: Session, body: EmailAnswer) -> Onboarded:
    """Trade the code for a new agent, its key and a bootstrap token."""
    redeemed = verification.redeem_code(node, db, body.challenge_id, BINDING, body.code)
    return _complete(node, db, *redeemed)


def complete_wallet_onboarding(node: Node, db: Session, body: WalletAnswer) -> Onboarded:
    """Trade the signature for a new agent, its key and a bootstrap token."""
    redeemed = verification.redeem_signature(node, db, body.challenge_id, BINDING, body.signature)
    return _complete(node, db, *redeemed)


def _rate_limit(
    resource_id: str | None, sender: Requester, body: Start
) -> tuple[RateLimit, Requester]:
    """A resource calls for all of its users, so it names the one to limit."""
    if resource_id:
        return STARTS_BY_RESOURCE, relayed(body.caller_address or "", resource_id)
    return STARTS, sender


def _complete(node: Node, db: Session, proof: Proof, challenge: Challenge) -> Onboarded:
    """Create the agent, its key and its bootstrap token, and commit."""
    resource = db.get_one(Resource, challenge.context["resource_id"])
    _check_terms(node, resource, challenge)
    try:
        choice = _create_agent(node, db, proof, challenge, resource)
    except Unavailable as outage:
        db.rollback()
        unspend(db, challenge.id)
        db.commit()
        advice = "The agent could not be created just now. Send the same request again in a moment."
        raise Unavailable(advice, cause=outage.cause or "The agents API failed.") from None

    lock_user(db, choice.user_id)  # again, since calling the agents API released the lock
    # With this lock, a change of terms is either seen below or ends the new bootstrap token.
    lock(db, Resource, Resource.id == resource.id)
    _check_terms(node, resource, challenge)
    now = node.clock()
    agent_id = choice.take(db, now)
    grant = _grant(node, choice.user_id, proof, agent_id, resource)
    connection, key = mint_key(db, grant, now)
    setup = replace(grant, label=BOOTSTRAP_LABEL)
    _, bootstrap_token = mint_bootstrap(db, setup, now, grant.limits.confirm)
    connection.agent.onboarded_at = now
    notify_about(node, db, connection, "onboarded")
    db.commit()
    return Onboarded(
        agent_id=agent_id,
        agent_name=connection.agent.name,
        agent_api_key=key,
        scope=connection.scope,
        bootstrap_token=bootstrap_token,
    )


def _request_for(node: Node, db: Session, resource_id: str | None, body: Start) -> ChallengeRequest:
    """`resource_id` is that of the resource which relays the call, if one does."""
    offering = [r for r in all_resources(db) if r.offers_onboarding and resource_id in (None, r.id)]
    if not offering:
        raise Forbidden(NOT_OFFERED)
    resource = resolve_resource(offering, body.resource)
    # An operator's API may refuse a second agent of the same name.
    name = parse_agent_name((body.agent_name or "").strip() or f"Agent {secrets.token_hex(3)}")
    statement = _statement(node, resource)
    context = {"resource_id": resource.id, "agent_name": name, "statement": statement}
    return ChallengeRequest(BINDING, "Your code to create an agent", statement, context)


def _grant(node: Node, user_id: str, proof: Proof, agent_id: str, resource: Resource) -> Grant:
    assert resource.onboarding_scope
    access = resource, resource.onboarding_scope, KEY_LABEL, _limits_offered(resource)
    assurance = Assurance(node.settings.require_passkey, now=node.clock())
    return Grant(user_id, proof.identity, agent_id, *access, Actor.APP, assurance)


def _create_agent(
    node: Node, db: Session, proof: Proof, challenge: Challenge, resource: Resource
) -> picker.Choice:
    """Create the agent. With an agents API this commits, and a new account is stored last."""

    def account() -> str:
        return get_or_create_user(db, proof, node.clock(), sign_up=node.settings.allow_signup).id

    if sources_of(node).agents_api is None:
        return picker.choose_new(node, db, account(), challenge.context["agent_name"], challenge.id)
    db.commit()  # the challenge is spent, so no other request works on it
    # Try the sign-up and roll it back, so that no agent is made for an account that is refused.
    user_id = account()
    identities, name = identity_names(db, user_id), challenge.context["agent_name"]
    require_for_grant(db, _grant(node, user_id, proof, "", resource), name, Limits())
    db.rollback()
    if "agent" not in challenge.context:  # each step is saved there, so that a retry resumes
        made = _create_once(node, db, identities, challenge)
        challenge.context = {**challenge.context, "agent": [made.id, made.name]}
        record_creation(db, [OwnedAgent(made.id, made.name, account())], node.clock())
        db.commit()
    return picker.confirm_new(node, db, account(), AgentListing(*challenge.context["agent"]))


def _create_once(
    node: Node, db: Session, identities: list[str], challenge: Challenge
) -> AgentListing:
    """Have the API create the agent, unless it did so for an earlier try whose reply was lost."""
    name, owned = challenge.context["agent_name"], picker.list_at_api(node, db, identities)
    if (before := challenge.context.get("owned_before")) is not None:
        for one in owned:
            if one.id not in before and one.name == name and not db.get(Agent, one.id):
                return one
    before = [one.id for one in owned]
    challenge.context = {**challenge.context, "owned_before": before}
    return picker.create_at_api(node, db, identities, name, before)


def _limits_offered(resource: Resource) -> Limits:
    daily, monthly = resource.onboarding_daily_limit, resource.onboarding_monthly_limit
    return Limits(resource.onboarding_confirm, daily=daily, monthly=monthly)


def _check_terms(node: Node, resource: Resource, challenge: Challenge) -> None:
    if _statement(node, resource) != challenge.context["statement"]:
        raise InvalidChallenge("The operator has changed the terms that were agreed to.")


def _statement(node: Node, resource: Resource) -> str:
    if not (resource.offers_onboarding and node.settings.allow_agent_creation):
        raise Forbidden(NOT_OFFERED)
    scope = resource.scopes.get(str(resource.onboarding_scope))
    spending = "It cannot spend."
    if scope.writes:
        limits = _limits_offered(resource).by_period.items()
        approved = resource.confirms_writes and resource.onboarding_confirm is Confirm.SITE
        spending = "It can spend that agent's funds"
        spending += ", with your approval each time" if approved else " without asking you"
        if resource.confirms_writes and limits:
            amounts = (f"{dollars(amount)} {period.per}" for period, amount in limits)
            spending += f", up to {' and '.join(amounts)}"
        spending += "."
    statement = (
        f"Create a new agent that you own, and give whoever asked for this a key to it at"
        f" {resource.url} with this access: {scope.label} ({scope.name}). {spending} They can also"
        f" set that agent up and make more such keys for {BOOTSTRAP_MINUTES} minutes. This does not"
        " sign anyone in, and gives no access to your other agents."
    )
    return re.sub(r"[^A-Za-z0-9 \-._~:/?#\[\]@!$&'()*+,;=]", "?", statement)  # EIP-4361's alphabet
