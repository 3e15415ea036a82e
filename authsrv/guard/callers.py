"""Who is calling, and for which agent."""

from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from authsrv.guard.refusals import InsufficientScope

CredentialKind = Literal["none", "app", "key", "bootstrap", "custom"]


@dataclass(frozen=True, kw_only=True)
class Caller:
    """One request's credential. With no credential, every text is empty."""

    agent_id: str
    scopes: Collection[str]  # with those they imply
    credential: CredentialKind = "custom"
    agent_name: str = ""
    user_id: str = ""
    identity: str = ""
    connection_id: str = ""
    client_id: str = ""
    token: str = field(default="", repr=False)
    address: str = ""  # the network address, as far as it can be told
    write_id: str = ""  # inside a write: authsrv's id for it

    @property
    def holder(self) -> str:
        """Whom sessions and rate limits belong to. Empty for a caller with no credential."""
        if self.credential == "custom":
            return repr((self.user_id, self.agent_id))
        return self.connection_id

    def at(self, address: str) -> "Caller":
        """Return a copy with this address. `dataclasses.replace` is too slow for every call."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), address=address)
        return copy

    def require(self, scope: str) -> None:
        """Answer 403 `insufficient_scope` unless the caller holds `scope`."""
        if scope not in self.scopes:
            raise InsufficientScope(scope)


NOBODY = Caller(agent_id="", scopes=(), credential="none")

current: ContextVar[Caller] = ContextVar("caller")


def caller() -> Caller:
    """The caller of the tool, resource, prompt, rule or check that is running."""
    try:
        return current.get()
    except LookupError:
        raise RuntimeError("caller() works only inside a call that the guard let in.") from None
