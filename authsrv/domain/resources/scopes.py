"""A resource's scopes: an ordered list in which each implies those before it."""

import re
from functools import cached_property
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator

from authsrv.core.errors import RequestError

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
        if len({*self.names, SETUP}) <= len(self.root):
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

    def implied_by(self, name: str) -> tuple[str, ...]:
        return self.names[: self.names.index(name) + 1] if name in self.names else (name,)

    def covers(self, held: str, needed: str) -> bool:
        return needed in self.implied_by(held)

    def highest_in(self, requested: str) -> Scope:
        """Return the highest scope requested, ignoring unknown ones such as `openid`."""
        words = set(re.split(r"[\s,+]+", requested))
        return next((s for s in reversed(self.root) if s.name in words), self.lowest)


DEFAULT_SCOPES = Scopes(
    (
        Scope(
            name="mcp:read",
            label="Read only",
            description="See this agent's balances and activity. It cannot trade.",
            writes=False,
        ),
        Scope(
            name="mcp:trade",
            label="Read and trade",
            description="See everything above, and trade with this agent's money.",
            writes=True,
        ),
    )
)
