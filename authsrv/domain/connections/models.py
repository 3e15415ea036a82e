from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import (
    CheckConstraint,
    ColumnElement,
    ForeignKey,
    Index,
    and_,
    false,
    func,
    or_,
    select,
)
from sqlalchemy.orm import Mapped, column_property, mapped_column, relationship

from authsrv.core.db.engine import Base, partial_index
from authsrv.core.revocations import Revocable, Revocation
from authsrv.domain.agents.models import Agent, Ownership
from authsrv.domain.clients.models import Client
from authsrv.domain.resources.models import Confirm, Resource


class Credential(StrEnum):
    APP = "app"
    KEY = "key"
    BOOTSTRAP = "bootstrap"


class TokenKind(StrEnum):
    CODE = "code"
    ACCESS = "access"
    REFRESH = "refresh"
    KEY = "key"
    BOOTSTRAP = "bootstrap"


class EndReason(StrEnum):
    """Why a connection ended."""

    REVOKED = "revoked"
    REVOKED_BY_APP = "revoked_by_app"
    REVOKED_BY_OPERATOR = "revoked_by_operator"
    REPLACED = "replaced"
    EXPIRED = "expired"
    CODE_REPLAYED = "code_replayed"
    REFRESH_REPLAYED = "refresh_replayed"
    OWNER_CHANGED = "owner_changed"
    AGENT_GONE = "agent_gone"
    AGENT_ARCHIVED = "agent_archived"
    IDENTITY_UNLINKED = "identity_unlinked"
    ACCOUNT_SECURED = "account_secured"
    ACCOUNT_DISABLED = "account_disabled"
    ACCOUNT_DELETED = "account_deleted"
    CLIENT_BLOCKED = "client_blocked"
    RESOURCE_REMOVED = "resource_removed"


class Ending(NamedTuple):
    at: datetime
    reason: EndReason | None


class Connection(Revocable, Base):
    """The access that one consent or one key gives to an agent. Once ended, it never reopens."""

    __tablename__ = "connections"
    __table_args__ = (
        Index(None, "user_id", "created_at"),
        Index(None, "user_id", "agent_id", "created_at"),
        Index(None, "created_at", "id"),
        partial_index(
            "ix_connections_with_end",
            "created_at",
            "id",
            where="ended_at IS NOT NULL OR expires_at IS NOT NULL",
        ),
        # It covers what the portal counts. It leaves out `last_used_at`, which changes often.
        Index(
            "ix_connections_counts",
            *("user_id", "ended_at", "agent_id", "scope", "resource_id"),
            *("expires_at", "made_after_revocation", "client_id"),
        ),
        Index(None, "agent_id", "user_id"),
        Index(None, "client_id", "id"),
        CheckConstraint("(credential = 'app') = (client_id IS NOT NULL)", "apps_have_clients"),
        CheckConstraint("(credential = 'app') = (site IS NOT NULL)", "apps_have_sites"),
        CheckConstraint("(ended_at IS NULL) = (ending IS NULL)", "endings_have_reasons"),
        CheckConstraint("confirm <> 'never' OR credential <> 'app'", "apps_confirm"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    credential: Mapped[Credential]
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    identity: Mapped[str]  # the identity that the user approved it with
    agent_id: Mapped[str] = mapped_column(ForeignKey("agents.id"))
    agent_name: Mapped[str | None]  # saved on revocation, to hide a later owner's renaming
    resource_id: Mapped[str] = mapped_column(ForeignKey("resources.id"))
    client_id: Mapped[str | None] = mapped_column(ForeignKey("clients.id"))
    label: Mapped[str]  # the owner's name for it, which starts as the app's own
    device: Mapped[str | None]  # the browser that it was approved from
    site: Mapped[str | None]  # an app's verified domain, or else its redirect's host
    hint: Mapped[str | None]  # a key's last characters
    scope: Mapped[str]  # the highest one granted

    confirm: Mapped[Confirm]
    ask_above: Mapped[Decimal | None]  # writes up to this amount run unasked
    write_limit: Mapped[Decimal | None]
    allowed_tools: Mapped[list[str] | None]
    expires_at: Mapped[datetime | None]
    keys_expire_at: Mapped[datetime | None]  # for a bootstrap token, the latest end of its keys

    created_at: Mapped[datetime]
    last_used_at: Mapped[datetime | None]
    used_generation: Mapped[int] = mapped_column(default=0)  # of the newest access token seen
    ended_at: Mapped[datetime | None]
    end_reason: Mapped[EndReason | None] = mapped_column("ending")
    if TYPE_CHECKING:  # mapped below
        active_at: Mapped[datetime]
        closed_at: Mapped[datetime | None]  # `ended_at`, or the time of a pending revocation
        closed_because: Mapped[EndReason | None]

    agent: Mapped[Agent] = relationship(lazy="joined", innerjoin=True)
    resource: Mapped[Resource] = relationship(lazy="joined", innerjoin=True)
    client: Mapped[Client | None] = relationship(lazy="joined")

    @property
    def access(self) -> str:
        """Return the scope's label, as pages show it."""
        return self.resource.scopes.label(self.scope)

    @property
    def tag(self) -> str:
        """Return the end of the id, by which pages tell an app's connections apart."""
        return f"#{self.id[-6:]}"

    @property
    def writes(self) -> bool:
        return self.resource.scopes.writes(self.scope)

    def ending(self, now: datetime) -> Ending | None:
        """Return when and why it ended, if it has. Pruning stores an expiry only later."""
        if self.expires_at and self.expires_at <= (self.closed_at or now):
            return Ending(self.expires_at, EndReason.EXPIRED)
        return Ending(self.closed_at, self.closed_because) if self.closed_at else None

    def is_live(self, now: datetime) -> bool:
        """As `live` does for a query."""
        return self.ending(now) is None


def covered_by(revocation: Revocation | type[Revocation]) -> ColumnElement[bool]:
    """Match the connections that a revocation ends but has not yet marked as ended.

    Given the class in place of one row, this is the condition that joins the two tables.
    """
    named: list[tuple[Any, Any]] = [
        (Connection.user_id, revocation.user_id),
        (Connection.client_id, revocation.client_id),
        (Connection.resource_id, revocation.resource_id),
    ]
    return and_(
        Connection.ended_at.is_(None),
        Connection.made_after_revocation < revocation.id,
        *(or_(value == None, column == value) for column, value in named),  # noqa: E711 (for both)
    )


Connection.active_at = column_property(
    func.coalesce(Connection.last_used_at, Connection.created_at)
)
_REVOCATION = select(Revocation).where(covered_by(Revocation)).correlate_except(Revocation)
Connection.closed_at = column_property(
    func.coalesce(
        Connection.ended_at,
        _REVOCATION.with_only_columns(func.min(Revocation.at)).scalar_subquery(),
    )
)
Connection.closed_because = column_property(
    func.coalesce(
        Connection.end_reason,
        _REVOCATION.with_only_columns(func.min(Revocation.end_reason)).scalar_subquery(),
    )
)


ITS_OWNERSHIP = (Ownership.agent_id == Connection.agent_id) & (
    Ownership.user_id == Connection.user_id
)
WRITES_WITHOUT_APPROVAL = (Connection.confirm != Confirm.SITE) | Connection.ask_above.is_not(None)


def live(now: datetime) -> ColumnElement[bool]:
    return unended(now) & ~_REVOCATION.exists()


def can_write(resources: Iterable[Resource]) -> ColumnElement[bool]:
    cases = [
        (Connection.scope == scope.name) & (Connection.resource_id == resource.id)
        for resource in resources
        for scope in resource.scopes.root
        if scope.writes
    ]
    return or_(false(), *cases)


def unended(now: datetime) -> ColumnElement[bool]:
    """Match connections that are live, unless a revocation that is still pending covers them."""
    unexpired = or_(Connection.expires_at.is_(None), Connection.expires_at > now)
    return and_(Connection.ended_at.is_(None), unexpired)


class Token(Base):
    """A token's digest and its connection. A spent token is kept so that a replay is detected."""

    __tablename__ = "tokens"
    __table_args__ = ({"sqlite_with_rowid": False},)

    digest: Mapped[bytes] = mapped_column(primary_key=True)
    kind: Mapped[TokenKind]
    connection_id: Mapped[str] = mapped_column(ForeignKey("connections.id"), index=True)
    generation: Mapped[int] = mapped_column(default=0)  # how many refreshes came before it
    issued_at: Mapped[datetime]
    expires_at: Mapped[datetime | None] = mapped_column(index=True)
    spent_at: Mapped[datetime | None]
    salt: Mapped[bytes | None]  # with a spent refresh token, gives the tokens it was traded for


class ImportedKey(Base):
    """The digest of an imported key, kept for good so that importing again cannot revive it."""

    __tablename__ = "imported_keys"

    digest: Mapped[bytes] = mapped_column(primary_key=True)


class Authorization(Base):
    """One browser flow, from /authorize on. If approved, it is kept until its connection ends."""

    __tablename__ = "authorizations"

    id: Mapped[str] = mapped_column(primary_key=True)
    browser_digest: Mapped[bytes]
    client_id: Mapped[str] = mapped_column(ForeignKey("clients.id"), index=True)
    resource_id: Mapped[str] = mapped_column(ForeignKey("resources.id"))
    redirect_uri: Mapped[str]
    state: Mapped[str | None]
    code_challenge: Mapped[str]
    requested_scope: Mapped[str]
    expires_at: Mapped[datetime] = mapped_column(index=True)
    decided_at: Mapped[datetime | None]
    connection_id: Mapped[str | None] = mapped_column(unique=True)
    replaces_id: Mapped[str | None]

    client: Mapped[Client] = relationship(lazy="joined", innerjoin=True)
    resource: Mapped[Resource] = relationship(lazy="joined", innerjoin=True)


def approved_in_browser(browser_digest: bytes) -> ColumnElement[bool]:
    """Match the connections that this browser approved, and whose app has redeemed its code."""
    flow = select(Authorization.id).where(Authorization.connection_id == Connection.id)
    tokens = select(Token.digest).where(Token.connection_id == Connection.id)
    redeemed = tokens.where(Token.kind != TokenKind.CODE).exists()
    return flow.where(Authorization.browser_digest == browser_digest).exists() & redeemed


class Submission(Base):
    __tablename__ = "submissions"

    digest: Mapped[bytes] = mapped_column(primary_key=True)
    attempt_id: Mapped[str]  # the request that has claimed the form
    created_id: Mapped[str | None]  # None until that request has finished
    user_id: Mapped[str | None] = mapped_column(index=True)  # set if `created_id` holds their data
    expires_at: Mapped[datetime] = mapped_column(index=True)
