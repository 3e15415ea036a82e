"""Client ID metadata documents: a client whose id is the https URL that describes it."""

from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import case, null, true
from sqlalchemy.orm import Session
from werkzeug.http import parse_age, parse_cache_control_header, parse_date

from authsrv.core.database import upsert
from authsrv.core.errors import RequestError
from authsrv.core.fetch import HttpReply
from authsrv.core.urls import split_url
from authsrv.domain.clients.client_metadata import InvalidMetadata, Metadata
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.clients.redirects import check_redirect_uri

FRESH_AT_LEAST = timedelta(minutes=5)
FRESH_BY_DEFAULT = timedelta(hours=1)
FRESH_AT_MOST = timedelta(days=1)
USABLE_FOR = timedelta(days=7)  # how long the last good copy is used while its host fails


def is_document_url(client_id: str) -> bool:
    try:
        parts = split_url(client_id)
    except ValueError:
        return False
    segments = set(parts.path.lower().replace("%2e", ".").split("/"))
    return client_id.startswith("https://") and len(parts.path) > 1 and not segments & {".", ".."}


def fresh_for(reply: HttpReply, now: datetime) -> timedelta:
    """Return how long the reply may be cached (RFC 9111 §4.2.1), within our own bounds."""
    control = parse_cache_control_header(reply.headers.get("Cache-Control"))
    if "no-store" in control or "no-cache" in control:
        seconds = 0.0
    elif (max_age := control.max_age) is not None:
        seconds = min(max_age, 2**31)
    elif expires := parse_date(reply.headers.get("Expires")):
        seconds = (expires - now).total_seconds()
    else:
        seconds = FRESH_BY_DEFAULT.total_seconds()
    age = parse_age(reply.headers.get("Age")) or timedelta()
    allowed = timedelta(seconds=max(max(seconds, 0) - age.total_seconds(), 0))
    return min(max(allowed, FRESH_AT_LEAST), FRESH_AT_MOST)


def store_document(
    db: Session, url: str, document: Metadata, now: datetime, fresh_until: datetime | None
) -> Client:
    """Keep a copy. One without `fresh_until` is pinned, and no fetched copy replaces it."""
    if document.client_id != url or not is_document_url(url):
        raise InvalidMetadata("Its client_id must be the https URL that it is served from.")
    if not document.uses_codes:
        raise InvalidMetadata("It must allow the authorization code flow.")
    methods = {
        document.token_endpoint_auth_method,
        *(document.token_endpoint_auth_methods_supported or ()),
    } - {None, ""} or {"none"}
    if "none" not in methods and not ("private_key_jwt" in methods and document.has_keys):
        raise InvalidMetadata("It must allow the method none, or private_key_jwt with keys.")
    values = {
        "kind": ClientKind.DOCUMENT if fresh_until else ClientKind.PINNED,
        "name": document.name,
        "redirect_uris": _usable(document.redirect_uris),
        "public": "none" in methods,
        "jwks_uri": document.jwks_uri,
        "jwks": None if document.jwks_uri else document.jwks,
        "fetched_at": now,
        "fresh_until": fresh_until,
    }
    # Keys that were fetched from the same place are still good.
    keys = {"jwks": case((Client.jwks_uri == document.jwks_uri, Client.jwks), else_=null())}
    db.execute(
        upsert(db, Client)
        .values(id=url, created_at=now, **values)
        .on_conflict_do_update(
            index_elements=[Client.id],
            set_=values | keys if document.jwks_uri else values,
            where=Client.kind != ClientKind.PINNED if fresh_until else true(),
        )
    )
    return db.get_one(Client, url, populate_existing=True)


def _usable(uris: list[str]) -> list[str]:
    """Return the URIs that we allow. The rest may be meant for other authorization servers."""
    usable = []
    for uri in uris:
        with suppress(RequestError):
            check_redirect_uri(uri)
            usable.append(uri)
    if not usable:
        raise InvalidMetadata("None of its redirect_uris is allowed.")
    return usable
