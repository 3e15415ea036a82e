"""`authsrv check`: try all that a node depends on, without migrating or sending mail."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from sqlalchemy import ColumnElement, Engine, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from authsrv.core.clock import system_clock
from authsrv.core.cluster import disagreements
from authsrv.core.db.backup import is_restored
from authsrv.core.db.engine import (
    DATABASE_SECONDS,
    Restored,
    open_engine,
    reason_for,
    statement_timeout,
)
from authsrv.core.db.migrations import require_current
from authsrv.core.db.storage import probe_write
from authsrv.core.environment import SettingsError
from authsrv.core.errors import RequestError
from authsrv.core.logs import collect_warnings
from authsrv.core.node import make_mailer
from authsrv.core.outbound.chain import Chains
from authsrv.core.outbound.fetch import FetchError, get_json, post_json
from authsrv.core.outbound.mail import Mailer
from authsrv.core.secrets import new_secret
from authsrv.core.settings import Settings, load_settings
from authsrv.core.text import counted, one_line
from authsrv.domain.accounts.external import REMEDY, provider_conflict
from authsrv.domain.accounts.sessions import login_gives_no_time
from authsrv.domain.agents.models import Agent, Ownership, SourceKind
from authsrv.domain.ownership.agents_api import AgentsApi
from authsrv.domain.ownership.erc721 import Erc721Registry
from authsrv.domain.ownership.statuses import in_use
from authsrv.domain.resources.resources import all_resources
from authsrv.domain.webhooks import webhook_faults
from authsrv.domain.writes.queries import unknown_writes
from authsrv.guard.protocol.urls import origin


class CheckResult(NamedTuple):
    check: str
    detail: str
    fix: str | None = None  # given only if it failed


def run_checks(gateways: Sequence[Path] = ()) -> Iterator[CheckResult]:
    try:
        settings = load_settings()
        settings.resolve_secret_key()
        engine = open_engine(settings.resolve_database_url())
    except SettingsError as error:
        yield CheckResult("settings", str(error), "Correct it in the environment or in .env.")
        return
    yield CheckResult("settings", f"The issuer is {settings.issuer}.")

    resources: list[str] = []
    agents: list[str] = []
    revision = None
    try:
        # These are not yielded yet, because a slow reader must not hold the transaction open.
        with statement_timeout(DATABASE_SECONDS), Session(engine) as db:
            if revision := require_current(db.connection()):
                results = [_database(engine, revision), *_stored_state(db, settings)]
                resources = [resource.url for resource in all_resources(db)]
                agents += db.scalars(select(Agent.id).filter_by(source=SourceKind.API).limit(5))
            else:
                results = [_empty_database(db)]
        if not resources:
            fix = "Run `authsrv serve --gateway FILE`, or `authsrv resource add URL`."
            results.append(CheckResult("resources", "No MCP server is registered.", fix))
    except SettingsError as error:
        fix = "Run this command with the release that the nodes run."
        results = [CheckResult("database", str(error), fix)]
    except DBAPIError as error:
        fix = "Check AUTHSRV_DATABASE_URL, and that the database is running and lets this host in."
        results = [CheckResult("database", reason_for(error), fix)]
    finally:
        engine.dispose()
    yield from results

    yield from _services(settings, agents)
    if gateways:
        from authsrv.server.gateway_checks import check_gateways  # its libraries slow the start

        yield from check_gateways(gateways, settings, has_schema=bool(revision))
    for url in resources:
        fix = (
            "Serve it with `authsrv serve --gateway FILE`, or behind authsrv.guard with the"
            " settings that `resource add` printed."
        )
        yield _attempt(url, partial(_resource, url, settings.issuer), fix)


def _database(engine: Engine, revision: str) -> CheckResult:
    with engine.connect() as connection:
        if is_restored(connection):
            fix = 'Choose one. See "Backup and restore" in docs/reference/operations.md.'
            return CheckResult("database", str(Restored()), fix)
    if fault := probe_write(engine):
        fix = "Free some space, or set AUTHSRV_DATABASE_URL to a primary that may be written to."
        return CheckResult("database", f"It cannot be written to: {fault}.", fix)
    return CheckResult("database", f"{engine.name}, at revision {revision}.")


def _empty_database(db: Session) -> CheckResult:
    """Report an empty database as ready, after a trial CREATE TABLE that is never committed."""
    db.begin_nested()  # without it, SQLite would run the statement outside any transaction
    db.execute(text("CREATE TABLE probe (id integer)"))
    detail = f"{db.get_bind().dialect.name}, empty. The next start migrates it."
    return CheckResult("database", detail)


def _stored_state(db: Session, settings: Settings) -> Iterator[CheckResult]:
    now = system_clock()
    if faults := disagreements(db, settings, now):
        yield CheckResult("nodes", ". ".join(faults), "Give every node the same value.")
    else:
        yield CheckResult("nodes", "No running node has another secret key or issuer.")
    yield from _missing_sources(db, settings)
    if conflict := provider_conflict(db, settings):
        yield CheckResult("login", conflict, REMEDY)
    if settings.offers("external") and login_gives_no_time(db, now):
        field = "auth_time" if settings.oidc_issuer else "authenticated_at"
        detail = (
            f"Your login sends no {field}, so people with no passkey or linked email address cannot"
            " grant trade."
        )
        fix = f"Have it send {field}, or link their addresses with `authsrv user link`."
        yield CheckResult("login", detail, fix)
    for webhook_id, fault in webhook_faults(db, settings.resolve_secret_key()):
        resend = fault and f"Once that is mended, run `authsrv webhook resend {webhook_id}`."
        yield CheckResult(f"webhook {webhook_id}", fault or "No delivery is failing.", resend)
    yield _writes(unknown_writes(db, now))


def _missing_sources(db: Session, settings: Settings) -> Iterator[CheckResult]:
    """Report connected agents whose source is not configured, since they stay paused."""
    unserved: dict[str, ColumnElement[bool]] = {
        "AUTHSRV_AGENT_REGISTRY": (Agent.source == SourceKind.REGISTRY)
        & ~Agent.id.startswith(f"{settings.agent_registry}:")
    }
    if not settings.agents_url:
        unserved["AUTHSRV_AGENTS_URL"] = Agent.source == SourceKind.API
    connected = select(Agent.id).join(Ownership).where(in_use(system_clock())).limit(1)
    for setting, which in unserved.items():
        if agent_id := db.scalar(connected.where(which)):
            detail = f"{setting} does not name the source of connected agents such as {agent_id}."
            yield CheckResult("agents", detail, "Set it again. Until then they are paused.")


def _writes(unknown: list[str]) -> CheckResult:
    if not unknown:
        return CheckResult("writes", "None of the last 24 hours has an unknown outcome.")
    detail = (
        f"{counted(len(unknown), 'write')} of the last 24 hours may or may not have run. Newest"
        f" first: {', '.join(unknown[:10])}."
    )
    fix = "Find each in your server's records, and settle it: POST /api/v1/admin/writes/ID/outcome."
    return CheckResult("writes", detail, fix)


def _services(settings: Settings, agents: list[str]) -> Iterator[CheckResult]:
    if mailer := make_mailer(settings):
        fix = "Check AUTHSRV_MAIL_FROM, and AUTHSRV_SMTP_URL (smtp:// for 587, smtps:// for 465)."
        yield _attempt("smtp", partial(_smtp, mailer), fix)
    if settings.google_client_id:
        fix = "Check the AUTHSRV_GOOGLE_ settings, and that this host can reach Google."
        client = settings.google_client_id, str(settings.google_client_secret)
        callback = settings.callback_url("google")
        yield _attempt("google", partial(_openid, settings.google_issuer, client, callback), fix)
    if settings.oidc_issuer:
        fix = "Check the AUTHSRV_OIDC_ settings, and that this host can reach the provider."
        client = str(settings.oidc_client_id), str(settings.oidc_client_secret)
        callback = settings.callback_url("external")
        yield _attempt("openid", partial(_openid, settings.oidc_issuer, client, callback), fix)
    chains = Chains(settings.rpc_urls)
    for chain in chains.ids:
        fix = f"Check the URL for {chain} in AUTHSRV_RPC_URLS."
        yield _attempt(f"rpc {chain}", partial(chains.check, chain), fix)
    if settings.agents_url and settings.agents_token:
        backend = AgentsApi(settings.agents_url, settings.agents_token)
        fix = "Check AUTHSRV_AGENTS_URL and AUTHSRV_AGENTS_TOKEN; see docs/reference/ownership.md."
        yield _attempt("agents api", partial(_backend, backend, agents), fix)
    if settings.agent_registry:
        fix = "Check that AUTHSRV_AGENT_REGISTRY names an ERC-721 contract on that chain."
        registry = Erc721Registry(settings.agent_registry, chains)
        yield _attempt("agent registry", partial(_registry, registry), fix)


def _attempt(name: str, check: Callable[[], str | None], fix: str) -> CheckResult:
    # A source's error says only that it failed, so capture the reason from its log.
    with collect_warnings() as warnings:
        try:
            return CheckResult(name, check() or "It answers.")
        except (RequestError, FetchError, OSError, ValueError) as error:
            reason = warnings[0].getMessage() if warnings else str(error)
            return CheckResult(name, one_line(reason)[:300], fix)


def _smtp(mailer: Mailer) -> str:
    mailer.check_sender()
    return "It lets us in, and accepts the sender."


def _openid(issuer: str, client: tuple[str, str], callback: str) -> str:
    """Ask with `requests`, as signing in does, so that the same proxy and authorities apply."""
    from authsrv.web.signin.openid import SystemAuthorities  # its libraries slow the start

    http = requests.Session()
    http.mount("https://", SystemAuthorities())
    url = f"{issuer}/.well-known/openid-configuration"
    try:
        reply = http.get(url, timeout=5, allow_redirects=False)
    except requests.RequestException as error:
        raise RequestError(f"{url} could not be read ({type(error).__name__}).") from None
    document = _document(url, reply.status_code, reply.content)
    if str(document.get("issuer")).rstrip("/") != issuer:
        raise RequestError(f"Its discovery document names the issuer {document.get('issuer')}.")
    if endpoint := document.get("token_endpoint"):
        # The client is authenticated first, so a good secret gets as far as `invalid_grant`.
        form = {"grant_type": "authorization_code", "code": "check", "redirect_uri": callback}
        reply = http.post(endpoint, form, auth=client, timeout=5, allow_redirects=False)
        if reply.status_code == 401 or "invalid_client" in reply.text:
            raise RequestError("It refuses the client id or secret.")
    return f"Discovered. The client must allow {callback}."


def _backend(backend: AgentsApi, agents: list[str]) -> None:
    backend.list(["email:check@example.com"])
    if agents and not backend.owners(agents):
        raise RequestError("Its /owners answers for none of the agents that we asked about.")


def _registry(registry: Erc721Registry) -> None:
    if not registry.owners([registry.listing(number).id for number in "01"]):
        raise RequestError("Its ownerOf gives no answer that can be read.")


def _resource(url: str, issuer: str) -> str:
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    headers = {"Accept": "application/json, text/event-stream"}
    reply = post_json(url, call, headers=headers)
    if reply.status != 401:
        raise RequestError(f"A request with no token got {reply.status}, not 401.")
    named = re.search(r'resource_metadata="([^"]+)"', reply.headers.get("WWW-Authenticate", ""))
    if not named:
        raise RequestError("Its 401 has no resource_metadata in WWW-Authenticate.")
    if not named[1].startswith((f"{origin(urlsplit(url))}/", f"{issuer}/")):
        raise RequestError(f"Its 401 points at another host: {named[1]}")
    reply = get_json(named[1])
    document = _document(named[1], reply.status, reply.body)
    if str(document.get("resource")).rstrip("/") != url:
        raise RequestError(f"Its metadata names the resource {document.get('resource')}.")
    if not isinstance(servers := document.get("authorization_servers"), list) or (
        issuer not in servers
    ):
        raise RequestError(f"Its metadata names the authorization servers {servers}, not {issuer}.")
    reply = post_json(url, call, headers={**headers, "Authorization": f"Bearer {new_secret('at')}"})
    if reply.status != 401:
        raise RequestError(
            f"A made-up token got {reply.status}, not 401. To check tokens it needs its current"
            " secret, and a running authsrv that it can reach."
        )
    return "Its 401 and its metadata lead here."


def _document(url: str, status: int, body: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if status == 200 and isinstance(document := json.loads(body), dict):
            return document
    raise RequestError(f"{url} answered {status}, with no JSON document.")
