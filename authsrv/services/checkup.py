"""Trying everything that a node depends on. Nothing is migrated, and no mail is sent."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any
from urllib.parse import urlsplit

import requests
from sqlalchemy import select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from authsrv.agents.backend import Backend
from authsrv.agents.models import Agent, SourceKind
from authsrv.agents.registry import Registry
from authsrv.core.chain import Chains
from authsrv.core.clock import system_clock
from authsrv.core.database import open_engine, patience, reason_for
from authsrv.core.errors import Refusal
from authsrv.core.fetch import FetchError, post_json
from authsrv.core.mail import Mailer
from authsrv.core.migrations import REVISIONS, revision_of
from authsrv.core.settings import Settings, SettingsError, load_settings
from authsrv.core.text import one_line
from authsrv.core.urls import origin
from authsrv.resources.registry import all_resources
from authsrv.services.fleet import disagreements
from authsrv.services.node import make_mailer


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str
    fix: str | None = None


def run_checks() -> Iterator[Finding]:
    try:
        settings = load_settings()
        settings.resolve_secret_key()
        engine = open_engine(settings.resolve_database_url())
    except SettingsError as error:
        yield Finding("settings", False, str(error), "Correct it in the environment or in .env.")
        return
    yield Finding("settings", True, f"The issuer is {settings.issuer}.")

    resources: list[str] = []
    agents: list[str] = []
    found: list[Finding] = []  # not yielded yet: a slow reader must not hold the transaction open
    try:
        with patience(5), Session(engine) as db:
            if (revision := revision_of(db.connection())) == REVISIONS[-1]:
                found.append(Finding("database", True, f"{engine.name}, at revision {revision}."))
                found.append(_nodes(disagreements(db, settings, system_clock())))
                resources = [resource.url for resource in all_resources(db)]
                agents += db.scalars(
                    select(Agent.id).where(Agent.source == SourceKind.API).limit(5)
                )
                if not resources:
                    fix = "Run `authsrv resource add URL`."
                    found.append(Finding("resources", False, "No MCP server is registered.", fix))
            else:
                detail = f"{engine.name}. The next start migrates it; check again then."
                found.append(Finding("database", True, detail))
    except (DBAPIError, SettingsError) as error:
        fix = "Check AUTHSRV_DATABASE_URL, and that the database is running and lets this host in."
        found.append(Finding("database", False, reason_for(error), fix))
    finally:
        engine.dispose()

    yield from found
    yield from _services(settings, agents)
    for url in resources:
        fix = "Serve it behind authsrv.guard, with the settings that `resource add` printed."
        yield _attempt(url, partial(_resource, url, settings.issuer), fix)


def _nodes(faults: list[str]) -> Finding:
    if faults:
        return Finding("nodes", False, ". ".join(faults), "Give every node the same value.")
    return Finding("nodes", True, "No running node has another secret key or issuer.")


def _services(settings: Settings, agents: list[str]) -> Iterator[Finding]:
    if mailer := make_mailer(settings):
        fix = "Check AUTHSRV_SMTP_URL: smtp:// is for port 587 and smtps:// for 465."
        yield _attempt("smtp", partial(_smtp, mailer), fix)
    if settings.google_client_id:
        fix = "Check AUTHSRV_GOOGLE_ISSUER, and that this host can reach it."
        yield _attempt("google", partial(_google, settings), fix)
    chains = Chains({chain: str(url) for chain, url in settings.rpc_urls.items()})
    for chain in chains.ids:
        fix = f"Check the URL for {chain} in AUTHSRV_RPC_URLS."
        yield _attempt(f"rpc {chain}", partial(chains.check, chain), fix)
    if settings.agents_url and settings.agents_token:
        backend = Backend(settings.agents_url, settings.agents_token)
        fix = "Check AUTHSRV_AGENTS_URL and AUTHSRV_AGENTS_TOKEN; see docs/ownership.md."
        yield _attempt("agents api", partial(_backend, backend, agents), fix)
    if settings.agent_registry:
        fix = "Check that AUTHSRV_AGENT_REGISTRY names an ERC-721 contract on that chain."
        registry = Registry(settings.agent_registry, chains)
        yield _attempt("agent registry", partial(_registry, registry), fix)


def _attempt(name: str, check: Callable[[], str | None], fix: str) -> Finding:
    # A source tells a person only that it failed. It tells the log why.
    warnings, log = BufferingHandler(100), logging.getLogger("authsrv")
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        return Finding(name, True, check() or "It answers.")
    except (Refusal, FetchError, OSError, ValueError) as error:
        reason = warnings.buffer[0].getMessage() if warnings.buffer else str(error)
        return Finding(name, False, one_line(reason)[:300], fix)
    finally:
        log.removeHandler(warnings)


def _smtp(mailer: Mailer) -> str:
    with mailer.connect() as smtp:
        smtp.noop()
    return "It lets us in."


def _google(settings: Settings) -> str:
    document = _get_json(f"{settings.google_issuer}/.well-known/openid-configuration")
    if str(document.get("issuer")).rstrip("/") != settings.google_issuer:
        raise Refusal(f"Its discovery document names the issuer {document.get('issuer')}.")
    return f"Discovered. The client must allow {settings.issuer}/login/google/callback."


def _backend(backend: Backend, agents: list[str]) -> None:
    backend.list(["email:check@example.com"])
    if agents and not backend.owners(agents):
        raise Refusal("Its /owners answers for none of the agents that we asked about.")


def _registry(registry: Registry) -> None:
    if not registry.owners([registry.listing(number).id for number in "01"]):
        raise Refusal("Its ownerOf gives no answer that can be read.")


def _resource(url: str, issuer: str) -> str:
    reply = post_json(
        url,
        {"jsonrpc": "2.0", "id": 1, "method": "tools/list"},
        headers={"Accept": "application/json, text/event-stream"},
    )
    if reply.status != 401:
        raise Refusal(f"A request with no token got {reply.status}, not 401.")
    named = re.search(r'resource_metadata="([^"]+)"', reply.headers.get("WWW-Authenticate", ""))
    if not named:
        raise Refusal("Its 401 has no resource_metadata in WWW-Authenticate.")
    if not named[1].startswith((f"{origin(urlsplit(url))}/", f"{issuer}/")):
        raise Refusal(f"Its 401 points at another host: {named[1]}")
    document = _get_json(named[1])
    if str(document.get("resource")).rstrip("/") != url:
        raise Refusal(f"Its metadata names the resource {document.get('resource')}.")
    if not isinstance(servers := document.get("authorization_servers"), list) or (
        issuer not in servers
    ):
        raise Refusal(f"Its metadata names the authorization servers {servers}, not {issuer}.")
    return "Its 401 and its metadata lead here."


def _get_json(url: str) -> dict[str, Any]:
    try:
        reply = requests.get(url, timeout=5, allow_redirects=False)
        document = reply.json() if reply.status_code == 200 else None
    except requests.RequestException as error:
        raise Refusal(f"{url} could not be read ({type(error).__name__}).") from None
    if not isinstance(document, dict):
        raise Refusal(f"{url} answered {reply.status_code}, with no JSON document.")
    return document
