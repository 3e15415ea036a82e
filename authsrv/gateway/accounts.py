"""Whose money a gateway spends: the settings of each listed agent, or those that all callers share.

Reading them looks up the values that the file takes from the environment.
"""

import os
import re
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from pydantic import SecretStr

from authsrv.domain.keys.key_file import read_owner_or_user
from authsrv.gateway.file import (
    AgentEntry,
    Constant,
    FromCode,
    FromEnvironment,
    GatewayFile,
    Mistake,
    blaming,
)
from authsrv.gateway.masking import is_named_as_secret, is_secret_setting
from authsrv.gateway.payees import paths_in
from authsrv.guard.http.parser import HEADER_NAME, HEADER_VALUE
from authsrv.guard.policy.arguments import IDEMPOTENCY_ARGUMENT, TOKEN_ARGUMENTS
from authsrv.guard.protocol.pinned import read_dotenv

SHARED = ""  # in place of an agent's id: the account of every caller that is not listed

WHOSE_MONEY = (
    "Say whose money this server holds. If it has one account's credentials, list the agent that"
    ' may use them, as [agents.NAME] with owner = "you@example.com". If it keeps agents apart by'
    " itself, add multi_tenant = true above the first [table]. Should that be untrue, anyone who"
    " signs up can spend the server's money."
)

_OWN_HEADERS = re.compile(
    r"(authsrv-|mcp-|content-).*|accept(-encoding)?|connection|last-event-id|transfer-encoding",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Account:
    """How the upstream is reached for a caller. A text in `arguments` names a caller's field."""

    upstream: str | None
    headers: dict[str, str | SecretStr | FromCode]
    env: dict[str, str | SecretStr]
    arguments: dict[str, str | SecretStr | FromCode | Constant]

    @property
    def secrets(self) -> list[str]:
        values = *self.headers.values(), *self.env.values(), *self.arguments.values()
        return [each.get_secret_value() for each in values if isinstance(each, SecretStr)]


def read_accounts(file: GatewayFile) -> dict[str, Account]:
    """Return the accounts by agent id. `SHARED` is among them if anyone unlisted may be served."""
    _check_whose_money(file)
    accounts = {name: _account(file, name, entry) for name, entry in file.agents.items()}
    owners = {name: _owner(file, name) for name in file.agents}
    for one, other in combinations(file.agents, 2):
        if owners[one] != owners[other] and accounts[one] == accounts[other]:
            advice = (
                f"It has another owner than {one}, but would spend the same money. Give each its"
                " own upstream, headers, env or arguments."
            )
            raise Mistake(("agents", other), advice)
    if not file.agents or file.serves_strangers:
        accounts[SHARED] = _account(file, SHARED, AgentEntry(owner="nobody"))
    return accounts


def naming_the_caller(file: GatewayFile) -> set[str]:
    """Return the arguments that tell callers apart. Two can share an agent's name, or an app."""
    return {
        name
        for name, value in file.arguments.items()
        if isinstance(value, str | FromCode) and value not in ("agent_name", "client_id")
    }


def _check_whose_money(file: GatewayFile) -> None:
    if file.agents and file.multi_tenant:
        raise Mistake(("multi_tenant",), f"Remove this, or [agents]. {WHOSE_MONEY}")
    if file.agents and file.onboarding_tools:
        advice = "Onboarding makes new agents, and only those under [agents] may use this server."
        raise Mistake(("onboarding_tools",), advice)
    if file.command and file.is_open_to_all:
        raise Mistake((), WHOSE_MONEY)
    if file.command and file.multi_tenant and not naming_the_caller(file):
        advice = (
            "A command gets no headers, so it must be told who is calling by an argument, such as"
            ' account = "agent_id" under [arguments]. Otherwise list its agents under [agents].'
        )
        raise Mistake(("multi_tenant",), advice)


def _owner(file: GatewayFile, agent_id: str) -> str:
    with blaming("agents", agent_id, "owner"):
        return read_owner_or_user(file.agents[agent_id].owner)


def _account(file: GatewayFile, agent_id: str, own: AgentEntry) -> Account:
    def table(name: str) -> dict[str, Any]:
        values = {}
        for where, entry in ((), file), (("agents", agent_id), own):
            for key, given in getattr(entry, name).items():
                value = _looked_up((*where, name, key), given)
                if fault := _fault(file, name, key, value):
                    raise Mistake((*where, name, key), fault)
                values[key.lower() if name == "headers" else key] = value
        return values

    where = ("agents", agent_id, "upstream") if agent_id else ("upstream",)
    if not (upstream := own.upstream or file.upstream) and not file.command:
        raise Mistake(where, "This key is missing. Add the server's URL, or else a command.")
    if upstream and file.command:
        raise Mistake(where, "Remove this, or the command.")
    return Account(upstream, table("headers"), table("env"), table("arguments"))


def _looked_up(key: tuple[str, ...], given: object) -> object:
    """Return a value of the file, as a `SecretStr` if it is one."""
    table, name = key[-2:]
    if isinstance(given, FromEnvironment):
        if not (value := (os.environ.get(given.env) or read_dotenv().get(given.env) or "").strip()):
            raise Mistake(key, f"Set {given.env} in the environment or .env.")
        return SecretStr(value)
    if table == "arguments":
        text = given.value if isinstance(given, Constant) else None
        return SecretStr(text) if isinstance(text, str) and is_named_as_secret(name) else given
    return SecretStr(given) if isinstance(given, str) and is_secret_setting(name) else given


def _fault(file: GatewayFile, table: str, name: str, value: object) -> str | None:
    text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
    in_payees = (path for t in file.tools.values() for each in t.payee for path in paths_in(each))
    match table:
        case "headers" if file.command:
            return "A command gets no headers. Put this under env or arguments."
        case "headers" if not HEADER_NAME.fullmatch(name) or _OWN_HEADERS.fullmatch(name):
            return "This header cannot be set. Use another name."
        case "headers" if isinstance(value, str | SecretStr) and not HEADER_VALUE.fullmatch(text):
            return "The value must be one line of ASCII."
        case "env" if not file.command:
            return "Only a command gets an environment. Put this under headers or arguments."
        case "env" if not re.fullmatch(r"[^=\0]+", name) or "\0" in text:
            return "An environment cannot hold this name or value."
        case "arguments" if name in (*TOKEN_ARGUMENTS, IDEMPOTENCY_ARGUMENT):
            return "This is the gateway's own. Remove it."
        case "arguments" if isinstance(value, SecretStr | FromCode) and name in in_payees:
            return "A payee is shown, and this is secret. Take it out of `payee`, or use a value."
    return None
