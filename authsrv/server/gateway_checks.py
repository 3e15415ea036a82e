"""What `authsrv check --gateway FILE` tries: the file, its agents, its upstream, and their fit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from enum import Enum
from pathlib import Path
from urllib.parse import urlsplit

from authsrv.app import create_app
from authsrv.core.errors import RequestError
from authsrv.core.node import Node
from authsrv.core.settings import Settings
from authsrv.core.text import one_line
from authsrv.domain.operator.servers import why_refused
from authsrv.gateway.backend import Backend, backends_of
from authsrv.gateway.file import FIELD, FromCode, GatewayFile, blaming, read_file
from authsrv.gateway.payees import paths_in
from authsrv.gateway.schemas import needed_by
from authsrv.gateway.survey import (
    TOOLS,
    Unauthorized,
    arguments_of,
    hint_of,
    read_lists,
    schema_of,
    secret_arguments,
)
from authsrv.guard.policy.functions import named_parameters
from authsrv.guard.protocol.addresses import LOOPBACK_HOSTS
from authsrv.guard.protocol.exact_json import Json
from authsrv.guard.protocol.meaning import Shape
from authsrv.server.checks import CheckResult
from authsrv.server.gateways import read_gateways


class Fault(Enum):
    GONE = "Rules that have no tool"
    NOT_TAKEN = "Arguments that the rule's tool does not take"
    PARAMETER = "Parameters of a function that its tool does not take"
    QUOTE = "Arguments that a quote needs, and its write does not take"
    UNUSED_FILL = "[arguments] that no tool takes"
    LOST_FILL = "[arguments] that a tool no longer takes"
    NO_CALLER = "Writes that take no argument which says who is calling"
    UNPRICED_ARGUMENT = "New arguments that the write's price ignores"
    NEEDED_SECRET = "Secrets that a tool needs, and [arguments] does not fill"


class Remark(Enum):
    NEW = "New tools"
    CHANGED = "Changed tools"
    HIDDEN = "Tools that have no rule, and so are hidden"
    UNPRICED = "Writes that have no price, and so no limit"
    NOT_READ_ONLY = "Reads that the server says are not read-only"


Finding = Fault | Remark


def check_gateways(
    paths: Sequence[Path], settings: Settings, has_schema: bool
) -> Iterator[CheckResult]:
    sound: list[Path] = []
    for path in paths:
        try:
            file = read_file(path)
            backends, _ = backends_of(path.parent, file)
            if has_schema:  # the resource's scopes are in the database, which `Node` would create
                with closing(Node(settings)) as node:
                    read_gateways(create_app(node), [*sound, path])
                    agents = [_agent(node, path, file, agent_id) for agent_id in file.agents]
                yield from agents
            sound.append(path)
            yield from _servers(path, file, backends)
        except RequestError as error:
            detail = str(error).removeprefix(f"{path}: ")
            fix = "Correct the file; see docs/reference/gateway.md."
            yield CheckResult(str(path), detail, fix)


def _agent(node: Node, path: Path, file: GatewayFile, agent_id: str) -> CheckResult:
    check, owner = f"{path} {agent_id}", file.agents[agent_id].owner
    with node.session() as db, blaming("agents", agent_id):
        if reason := why_refused(db, agent_id, owner):
            return CheckResult(check, reason, "Until that changes, this agent is refused.")
    return CheckResult(check, f"Only {owner} may use it here.")


def _servers(path: Path, file: GatewayFile, backends: dict[str, Backend]) -> Iterator[CheckResult]:
    labels = {backend: f"{path} {agent_id}".strip() for agent_id, backend in backends.items()}
    listed: dict[Backend, list[Json]] = {}
    for backend, label in labels.items():
        try:
            listed[backend] = read_lists(backend, [TOOLS])[TOOLS]
        except RequestError as error:
            yield _unanswered(f"{label} upstream", backend, error)
        else:
            yield CheckResult(f"{label} upstream", "It answers.")
    if listed:
        yield _rules(f"{path} rules", file, listed)
    if secrets := {name for each in listed.items() for name in _hidden_secrets(*each)}:
        detail = (
            f"{_naming('Apps can neither see nor send these', secrets)} If the server needs one,"
            ' add NAME = { env = "VARIABLE" } under [arguments]. If one is no secret, list it in'
            " shown_arguments."
        )
        yield CheckResult(f"{path} secrets", detail)
    for backend in listed:
        if backend.account.upstream:
            yield _bypass(f"{labels[backend]} bypass", backend)


def _unanswered(check: str, backend: Backend, error: RequestError) -> CheckResult:
    account = backend.account
    needs_a_caller = any(isinstance(value, FromCode) for value in account.headers.values())
    if needs_a_caller and isinstance(error, Unauthorized):
        detail = "It answers only with a caller's headers, so its tools could not be checked."
        return CheckResult(check, detail)
    if account.upstream:
        fix = "Check that the server is running, and the file's upstream and [headers]."
    else:
        fix = "Check the file's command and env. The command runs in the file's folder."
    return CheckResult(check, str(error), fix)


def _rules(check: str, file: GatewayFile, listed: dict[Backend, list[Json]]) -> CheckResult:
    findings = _compare(file, listed)
    detail = " ".join(_naming(finding.value, names) for finding, names in findings.items())
    if not any(isinstance(finding, Fault) for finding in findings):
        return CheckResult(check, detail or "Every tool has a rule.")
    fix = "Correct those rules and functions. `authsrv gateway init` prints the upstream's names."
    if Remark.CHANGED in findings:
        fix += " Once they are right, take its [surveyed] too."
    return CheckResult(check, detail, fix)


def _bypass(check: str, backend: Backend) -> CheckResult:
    """Check that callers cannot reach the upstream directly, with no token and no approval."""
    account = backend.account
    public = {name: value for name, value in account.headers.items() if name == "host"}
    if account.headers != public:
        stranger = Backend(backend.file, "", replace(account, headers=public), backend.code)
        try:
            read_lists(stranger, [TOOLS])
        except RequestError:
            return CheckResult(check, "The upstream refuses a request without [headers].")
    elif urlsplit(account.upstream).hostname in LOOPBACK_HOSTS:
        detail = (
            "The upstream answers without a header from the gateway, so any program on this"
            " machine can call it. Make sure that it listens on loopback only."
        )
        return CheckResult(check, detail)
    detail = "The upstream answers without a header from the gateway, so callers can go around it."
    fix = "Have the upstream refuse every request that lacks a secret, and send that in [headers]."
    return CheckResult(check, detail, fix)


def _naming(what: str, names: Iterable[str]) -> str:
    return f"{what}: {', '.join(one_line(name)[:300] for name in sorted(names))}."


def _compare(file: GatewayFile, listed: dict[Backend, list[Json]]) -> dict[Finding, set[str]]:
    """Return the names that each fault or remark is about. Agents may have different tools."""
    found: dict[Finding, set[str]] = defaultdict(set)
    for backend, tools in listed.items():
        by_name = {tool["name"]: tool for tool in tools}
        for tool in tools:
            for finding, about in _about_tool(backend, tool, by_name):
                found[finding].add(about)
        taken = {name for tool in tools for name in arguments_of(tool)}
        found[Fault.UNUSED_FILL] |= backend.account.arguments.keys() - taken
    names = {tool["name"] for tools in listed.values() for tool in tools}
    found[Fault.GONE] = file.tools.keys() - names
    return {finding: found[finding] for finding in (*Fault, *Remark) if found[finding]}


def _hidden_secrets(backend: Backend, tools: list[Json]) -> set[str]:
    """Return the arguments that apps cannot send because of their names, and nothing fills."""
    schemas = [schema_of(tool) for tool in tools if tool["name"] in backend.file.tools]
    names = {name for name, _ in secret_arguments(schemas)}.union(*map(needed_by, schemas))
    return (names & backend.arguments.secrets_in(schemas)) - backend.account.arguments.keys()


def _about_tool(backend: Backend, tool: Json, tools: Json) -> Iterator[tuple[Finding, str]]:
    file, code = backend.file, backend.code
    name, schema, arguments = tool["name"], schema_of(tool), set(arguments_of(tool))
    before = set(file.surveyed.get(name, arguments))
    gained, lost = arguments - before, before - arguments
    if file.surveyed and name not in file.surveyed and name not in file.tools:
        yield Remark.NEW, name
    if (rule := file.tools.get(name)) is None:
        yield Remark.HIDDEN, name
        return
    if changes := [f"+{new}" for new in sorted(gained)] + [f"-{old}" for old in sorted(lost)]:
        yield Remark.CHANGED, f"{name} ({' '.join(changes)})"
    if not rule.can_write and hint_of(tool, "readOnlyHint") is False:
        yield Remark.NOT_READ_ONLY, name

    filled, secrets = backend.account.arguments, _hidden_secrets(backend, [tool])
    yield from ((Fault.LOST_FILL, f"{each} in {name}") for each in lost & filled.keys())
    yield from ((Fault.NEEDED_SECRET, f"{each} in {name}") for each in secrets & needed_by(schema))
    if rule.can_write and backend.cannot_tell_whose(arguments):
        yield Fault.NO_CALLER, name

    def is_missing(path: str, *, in_lists: bool = False) -> bool:
        return path.partition(".")[0] in lost or not _has_path(schema, path, in_lists)

    amounts = [rule.amount] if isinstance(rule.amount, str) else []
    missing = list(filter(is_missing, amounts + FIELD.findall(rule.summary or "")))
    missing += (p for each in rule.payee for p in paths_in(each) if is_missing(p, in_lists=True))
    yield from ((Fault.NOT_TAKEN, f"{path} in {name}") for path in missing)
    priced_by = {path.partition(".")[0] for path in amounts}
    if rule.describe:
        priced_by = set(named_parameters(code.function(rule.describe, "tools", name, "describe")))
        for parameter in filter(is_missing, priced_by):
            yield Fault.PARAMETER, f"{parameter} of {rule.describe}() in {name}"
    if quote := tools.get(rule.quote or ""):
        priced_by = set(arguments_of(quote))
        for each in needed_by(schema_of(quote)) - arguments - filled.keys():
            yield Fault.QUOTE, f"{each} of {rule.quote} in {name}"
    # An argument such as `leverage` would let a call move more than it counts for.
    if rule.is_priced:
        for each in gained - priced_by - filled.keys() - secrets:
            yield Fault.UNPRICED_ARGUMENT, f"{each} in {name}"
    elif rule.can_write:
        yield Remark.UNPRICED, name


def _has_path(schema: Json, path: str, in_lists: bool) -> bool:
    """Return whether a call could have a value at a path such as `order.usd`."""
    shape = Shape(schema)
    for name in path.split("."):
        if in_lists:  # a payee's path passes through a batch
            shape = shape.with_items()
        elif shape.types == {"array"}:
            return False
        if not (name in shape.properties or shape.takes_any_key):
            return False
        shape = shape.field(name)
    return True
