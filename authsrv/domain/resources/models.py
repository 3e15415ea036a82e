"""A resource, and its scopes: an ordered list in which each implies those before it."""

import re
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator
from sqlalchemy import (
    ColumnElement,
    Dialect,
    Exists,
    SQLColumnExpression,
    Text,
    TypeDecorator,
    exists,
    literal_column,
    or_,
)
from sqlalchemy.orm import Mapped, mapped_column

from authsrv.core.db.engine import Base, partial_index
from authsrv.core.errors import RequestError
from authsrv.guard.protocol.oauth import READ_SCOPE, TRADE_SCOPE, implied_by

EVERY_RESOURCE = "*"
SETUP = "setup"  # a bootstrap token's only scope; no resource may define it


class Scope(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    name: str = Field(pattern=r"^[A-Za-z0-9:._/-]{1,64}$")
    label: str = Field(min_length=1, max_length=40)
    description: str = Field(min_length=1, max_length=200)
    writes: bool


class Scopes(RootModel[tuple[Scope, ...]]):
    root: tuple[Scope, ...] = Field(min_length=1, max_length=10)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if SETUP in self.names or len(set(self.names)) < len(self.names):
            raise ValueError(f"each scope needs its own name, and '{SETUP}' is reserved")
        writes = [scope.writes for scope in self.root]
        if writes != sorted(writes):
            raise ValueError("scopes that write must come last: each implies those before it")
        return self

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(scope.name for scope in self.root)

    @property
    def lowest(self) -> Scope:
        return self.root[0]

    def get(self, name: str) -> Scope:
        for scope in self.root:
            if scope.name == name:
                return scope
        raise RequestError(
            f"Choose one level of access: {' or '.join(s.label for s in self.root)}.",
            code="invalid_scope",
        )

    def label(self, name: str) -> str:
        """Return a scope's label. History may name one that has since been removed."""
        if name == SETUP:
            return "Set-up only"
        return self.get(name).label if name in self.names else name

    def writes(self, name: str) -> bool:
        return name in self.names and self.get(name).writes

    def covers(self, held: str, needed: str) -> bool:
        return needed in implied_by(held, self.names)

    def highest_of(self, names: set[str | None]) -> str:
        """Return the highest of the scopes that a program or a file names, and refuse any other."""
        if not names or names - set(self.names):
            listed = ", ".join(self.names)
            raise RequestError(f"The scope must be one of {listed}.", code="invalid_scope")
        return next(name for name in reversed(self.names) if name in names)

    def named_or_lowest(self, name: str | None) -> str:
        return self.highest_of({name or self.lowest.name})

    def highest_in(self, requested: str) -> Scope:
        """Return the highest scope requested, ignoring unknown ones such as `openid`."""
        words = set(re.split(r"[\s,+]+", requested))
        return next((s for s in reversed(self.root) if s.name in words), self.lowest)


DEFAULT_SCOPES = Scopes(
    (
        Scope(
            name=READ_SCOPE,
            label="Read only",
            description="See this agent's balances and activity. It cannot trade.",
            writes=False,
        ),
        Scope(
            name=TRADE_SCOPE,
            label="Read and trade",
            description="See everything above, and trade with this agent's money.",
            writes=True,
        ),
    )
)


class Confirm(StrEnum):
    """How a write is confirmed, strictest first."""

    SITE = "site"
    CHAT = "chat"
    NEVER = "never"


class ScopesJson(TypeDecorator[Scopes]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Scopes | None, dialect: Dialect) -> str | None:
        return None if value is None else value.model_dump_json()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Scopes | None:
        return _parse_scopes(value) if value else None


@lru_cache(256)  # every introspection reads them
def _parse_scopes(stored: str) -> Scopes:
    return Scopes.model_validate_json(stored)


class Resource(Base):
    """An MCP server. Its id and secret are the credentials it introspects with."""

    __tablename__ = "resources"
    __table_args__ = (
        partial_index("uq_resources_url", "url", where="removed_at IS NULL", unique=True),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    url: Mapped[str]
    former_urls: Mapped[list[str] | None]  # still used by apps that connected there
    name: Mapped[str]
    secret_digest: Mapped[bytes]
    old_secret_digest: Mapped[bytes | None]  # accepted too, during the overlap of a rotation
    old_secret_until: Mapped[datetime | None]
    scopes: Mapped[Scopes] = mapped_column(ScopesJson)
    # Set once the server declares that it asks us before each write.
    write_tools: Mapped[list[str] | None]
    unpriced_tools: Mapped[list[str] | None]  # those of them that a gateway's file gives no price
    # If set, only these agents may use it. Each id maps to the user who must own that agent.
    listed_agents: Mapped[dict[str, Any] | None]
    key_prefix: Mapped[str | None]
    # Onboarding is off while it has no scope.
    onboarding_scope: Mapped[str | None]
    onboarding_confirm: Mapped[Confirm] = mapped_column(default=Confirm.SITE)
    onboarding_daily_limit: Mapped[Decimal | None]
    onboarding_monthly_limit: Mapped[Decimal | None]
    created_at: Mapped[datetime]
    removed_at: Mapped[datetime | None]

    def admits(self, agent_id: str, user_id: str) -> bool:
        return self.listed_agents is None or self.listed_agents.get(agent_id) == user_id

    def declare_writes(self, tools: list[str], unpriced: list[str] | None = None) -> None:
        self.write_tools, self.unpriced_tools = tools, unpriced

    @property
    def admits_new_agents(self) -> bool:
        return self.listed_agents is None

    @property
    def offers_onboarding(self) -> bool:
        return bool(self.onboarding_scope) and self.admits_new_agents and not self.removed_at

    @property
    def bootstrap_ceiling(self) -> str:
        """The highest scope of a key that a bootstrap token makes."""
        return self.onboarding_scope or self.scopes.lowest.name

    @property
    def is_about_trading(self) -> bool:
        """Whether pages may say "trade". A resource with custom scopes may write anything."""
        return self.scopes == DEFAULT_SCOPES

    @property
    def confirms_writes(self) -> bool:
        return self.write_tools is not None


class ResourcePause(Base):
    """The operator has paused a resource's writes. Resuming deletes the row."""

    __tablename__ = "resource_pauses"

    resource_id: Mapped[str] = mapped_column(primary_key=True)  # or `EVERY_RESOURCE`


def is_paused(resource_id: SQLColumnExpression[str] | str) -> Exists:
    every: ColumnElement[str] = literal_column(f"'{EVERY_RESOURCE}'")  # quicker than a parameter
    return exists().where(or_(*(ResourcePause.resource_id == one for one in (resource_id, every))))
