"""The operator making a key or a bootstrap token for a user's agent, or adopting a secret."""

from dataclasses import replace

from pydantic import Field
from sqlalchemy.orm import Session

from authsrv.core.bodies import Body
from authsrv.core.database import changed, upsert
from authsrv.core.errors import Conflict, Refusal, about_field
from authsrv.core.events import Actor, as_operator
from authsrv.core.money import dollars
from authsrv.core.node import Node
from authsrv.core.secrets import digest
from authsrv.domain.accounts.step_up import OPERATOR
from authsrv.domain.admin.access import AccessFields, naming_limits, read_limits, read_scope
from authsrv.domain.admin.directory import AgentId, Name, describe_connection
from authsrv.domain.admin.owners import ask_about_agent, lock_owner, read_owner, take_agent
from authsrv.domain.admin.records import ConnectionRecord
from authsrv.domain.connections import notices
from authsrv.domain.connections.issue import ConnectionParams, limits_for_scope, lock_resource
from authsrv.domain.connections.limit_fields import Limits
from authsrv.domain.connections.limits import merge_limits
from authsrv.domain.connections.models import ImportedKey, Token
from authsrv.domain.keys import minting
from authsrv.domain.keys.key_file import read_digest, read_key
from authsrv.domain.resources.resources import named_or_only_resource
from authsrv.domain.resources.scopes import SETUP


class ForAgent(Body):
    owner: Name
    """A user's id or identity. An identity that has no account gets one."""
    agent_id: AgentId
    agent_name: str | None = None
    """Names an agent that authsrv has not seen. It is needed to create a local one."""
    resource: Name | None = None
    """The server's URL, if there are several."""
    label: str | None = None


class AdminKeyRequest(ForAgent, AccessFields):
    """The key gets the lowest scope and asks on the site, unless this says otherwise."""

    prefix: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,31}$")
    """Begins the key, in place of `agent`. A `-` follows, unless it ends in `-` or `_`."""
    key: str | None = None
    """A secret that you have issued already, to adopt in place of making one."""
    key_sha256: str | None = None
    """The same, as its SHA-256 digest in hex or base64."""


class MadeKey(ConnectionRecord):
    agent_api_key: str | None
    """Given only here. It is null for a key that was adopted."""


class MadeBootstrapToken(ConnectionRecord):
    bootstrap_token: str


@as_operator()
def make_key(node: Node, db: Session, request: AdminKeyRequest) -> MadeKey:
    """Make or adopt a key, and tell its owner."""
    label = _read_label(request, "Key")
    adopted = _read_adopted(request)
    params, before = _lock_params(node, db, request, request)
    secret = None
    if adopted:
        _reserve(db, adopted, "key" if request.key else "key_sha256")
    else:
        secret = minting.new_key(request.prefix or minting.KEY_PREFIX)
    hint = (secret or request.key or "")[-4:] or None
    with naming_limits():
        key = minting.open_key(
            db, params, label, adopted or digest(str(secret)), hint, node.clock()
        )
    notices.connected(node, db, key, before)
    return MadeKey(**dict(describe_connection(db, key, node.clock())), agent_api_key=secret)


@as_operator()
def make_bootstrap_token(node: Node, db: Session, request: ForAgent) -> MadeBootstrapToken:
    """Make a bootstrap token, and tell the agent's owner."""
    label = _read_label(request, minting.BOOTSTRAP_LABEL)
    params, _ = _lock_params(node, db, request, AccessFields())
    made, secret = minting.mint_for_owner(node, db, replace(params, scope=SETUP), label)
    record = describe_connection(db, made, node.clock())
    return MadeBootstrapToken(**dict(record), bootstrap_token=secret)


def _lock_params(
    node: Node, db: Session, request: ForAgent, access: AccessFields
) -> tuple[ConnectionParams, Limits]:
    """Check the request and lock what it names. Also return the agent's limits until now."""
    owner = read_owner(request.owner)
    with about_field("resource"):
        if (resource := named_or_only_resource(db, request.resource)) is None:
            raise Refusal("Give the URL of a server in `authsrv resource list`.")
    scope = read_scope(access, resource) or resource.scopes.lowest.name
    limits = read_limits(access, resource, node.clock()).over(Limits())
    limits = limits_for_scope(limits, resource, scope)
    agent = ask_about_agent(node, db, request.agent_id, request.agent_name)

    user_id, identity = lock_owner(db, owner, node.clock())
    lock_resource(db, resource.id)
    ownership = take_agent(db, user_id, agent, node.clock())
    before = Limits(daily=ownership.daily_limit)
    if before.daily is not None and merge_limits(before, Limits(daily=limits.daily)).unseen:
        raise Conflict(
            f"daily_limit: The agent's is {dollars(before.daily)}, and a new key cannot raise it."
            " Leave this out, or change it on a connection."
        )
    who = user_id, identity, ownership.agent_id
    params = ConnectionParams(*who, resource, scope, limits, Actor.OPERATOR, assurance=OPERATOR)
    return params, before


def _read_label(request: ForAgent, default: str) -> str:
    with about_field("label"):
        return minting.parse_label(default if request.label is None else request.label)


def _read_adopted(request: AdminKeyRequest) -> bytes | None:
    """Return the digest of the secret to adopt, if there is one."""
    given = list(request.model_dump(include={"prefix", "key", "key_sha256"}, exclude_none=True))
    if len(given) > 1:
        raise Refusal(f"{given[0]}: Give this or {given[1]}, not both.")
    if request.key is not None:
        with about_field("key"):
            adopted = read_key(key := request.key.strip())
            if any(key in (shown or "") for shown in (request.label, request.agent_name)):
                raise Refusal("It is also in a name, where it would be stored and shown.")
            request.key = key
        return adopted
    with about_field("key_sha256"):
        return None if request.key_sha256 is None else read_digest(request.key_sha256.strip())


def _reserve(db: Session, key_digest: bytes, field: str) -> None:
    """Remember an adopted key for good, so that adopting it again cannot undo a revocation."""
    remember = upsert(db, ImportedKey).values(digest=key_digest).on_conflict_do_nothing()
    if not changed(db, remember) or db.get(Token, key_digest) is not None:
        raise Conflict(f"{field}: This secret is in use here, or has been.")
