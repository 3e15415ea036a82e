"""Who is calling, and for which agent."""

from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from authsrv.guard.refusals import InsufficientScope, Refusal

Credential = Literal["none", "app", "key", "bootstrap", "custom"]

KEY_ARGUMENTS = ("agentApiKey", "agent_api_key")
_AGENT_ARGUMENTS = ("agentId", "agent_id")


@dataclass(frozen=True, kw_only=True)
class Caller:
    """One request's credential. With no credential, every text is empty."""

    agent_id: str
    scopes: Collection[str]  # with those they imply
    credential: Credential = "custom"
    agent_name: str = ""
    user_id: str = ""
    identity: str = ""
    connection_id: str = ""
    client_id: str = ""
    token: str = field(default="", repr=False)
    address: str = ""  # the network address, as far as it can be told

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


def check_identity(who: Caller, arguments: object) -> None:
    """Refuse arguments that name another key or agent, at any depth."""
    if who.credential == "none":
        return
    own = dict.fromkeys(KEY_ARGUMENTS, who.token) | dict.fromkeys(_AGENT_ARGUMENTS, who.agent_id)
    unread = [arguments]
    while unread:
        value = unread.pop()
        if isinstance(value, list):
            unread.extend(value)
        elif isinstance(value, dict):
            unread.extend(value.values())
            for name in own.keys() & value.keys():
                if value[name] is not None and str(value[name]) not in ("", own[name]):
                    raise Refusal(
                        "AGENT_IDENTITY_MISMATCH",
                        f"This connection acts for one agent only, and {name} names another.",
                    )


def without_keys(value: Any) -> Any:
    """Remove the caller's key from a write's arguments, which are stored and shown."""
    if isinstance(value, dict):
        return {name: without_keys(v) for name, v in value.items() if name not in KEY_ARGUMENTS}
    return list(map(without_keys, value)) if isinstance(value, list) else value
