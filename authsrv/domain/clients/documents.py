"""Client ID metadata documents: a client whose id is the https URL that describes it.

We keep a copy of each document and of the client's keys, and use it while their host fails.
Fetching commits first.
"""

import json
import logging
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import case, null, true, update
from sqlalchemy.orm import Session
from werkzeug.http import parse_age, parse_cache_control_header, parse_date

from authsrv.core.db.engine import changed, upsert
from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.node import Node
from authsrv.core.outbound import fetch
from authsrv.core.rate_limits import RateLimit, Requester
from authsrv.domain.clients.models import Client, ClientKind
from authsrv.domain.clients.registration import (
    InvalidMetadata,
    Metadata,
    check_redirect_uri,
    parse_metadata,
    public_keys,
)
from authsrv.guard.protocol.urls import split_url

log = logging.getLogger(__name__)

FRESH_AT_LEAST = timedelta(minutes=5)
FRESH_BY_DEFAULT = timedelta(hours=1)
FRESH_AT_MOST = timedelta(days=1)
USABLE_FOR = timedelta(days=7)  # how long the last good copy is used while its host fails
RETRY_AFTER = timedelta(minutes=1)
# More than one, because the first requests under a new key often arrive together.
KEY_FETCHES = RateLimit("key fetches", 10, timedelta(minutes=1))


class DocumentWithdrawn(RequestError):
    """The host removed the document or made it invalid, so the stored copy must not be used."""


def fetch_client(node: Node, db: Session, client_id: str) -> Client:
    """Return the client. If its document is new or stale, fetch it, store it and commit."""
    client, now = db.get(Client, client_id), node.clock()
    if client is None:
        if not is_document_url(client_id):
            raise RequestError(
                "We do not know this app; its registration may have lapsed. Remove the connector"
                " from your app, then add it again."
            )
        return _fetch_document(node, db, client_id)
    if client.kind is not ClientKind.DOCUMENT or client.blocked_at:
        return client
    if client.fresh_until and client.fresh_until > now:
        return client
    try:
        return _fetch_document(node, db, client_id)
    except DocumentWithdrawn:
        client.fetched_at = None
        db.commit()
        raise
    except RequestError:
        if not client.fetched_at or now - client.fetched_at >= USABLE_FOR:
            raise
    client.fresh_until = now + RETRY_AFTER
    db.commit()
    return client


def is_document_url(client_id: str) -> bool:
    try:
        parts = split_url(client_id)
    except ValueError:
        return False
    segments = set(parts.path.lower().replace("%2e", ".").split("/"))
    return client_id.startswith("https://") and len(parts.path) > 1 and not segments & {".", ".."}


def fresh_for(reply: fetch.HttpReply, now: datetime) -> timedelta:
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
    supported = document.token_endpoint_auth_methods_supported or ()
    methods = {one for one in (document.token_endpoint_auth_method, *supported) if one} or {"none"}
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


def fetch_keys(node: Node, db: Session, client: Client, requester: Requester) -> None:
    """Bring `client.jwks` up to date, from its document or from where that says the keys are."""
    KEY_FETCHES.spend(db, requester, node.clock())
    if client.jwks_uri:
        with suppress(RequestError):
            fetch_client(node, db, client.id)
    else:
        _fetch_document(node, db, client.id)
    if not (url := client.jwks_uri):
        return
    try:
        jwks = public_keys(json.loads(_commit_and_fetch(node, db, url).body))
    except (ValueError, RecursionError):
        raise InvalidMetadata("jwks_uri must serve a JWK set.") from None
    same = update(Client).where(Client.id == client.id, Client.jwks_uri == url)
    changed(db, same.values(jwks=jwks, jwks_fetched_at=node.clock()))
    db.commit()
    db.refresh(client)


def _fetch_document(node: Node, db: Session, url: str) -> Client:
    reply, now = _commit_and_fetch(node, db, url), node.clock()
    unusable = "This app's description cannot be used. {} Tell the app's maker."
    try:
        document = parse_metadata(reply.body)
    except InvalidMetadata as error:  # this may be a maintenance page, so keep the stored copy
        raise RequestError(unusable.format(error.message)) from None
    try:
        fresh_until = now + fresh_for(reply, now)
        client = store_document(db, url, document, now, fresh_until)
    except InvalidMetadata as error:
        raise DocumentWithdrawn(unusable.format(error.message)) from None
    db.commit()
    return client


def _commit_and_fetch(node: Node, db: Session, url: str) -> fetch.HttpReply:
    db.commit()  # hold no transaction while the host takes its time
    try:
        with node.document_calls:
            reply = fetch.ask_stranger(url)
    except fetch.FetchError as error:
        log.warning("A client's document was not fetched: %s", error)
    else:
        if reply.status == 200:
            return reply
        log.warning("A client's document was not fetched: %s answered %d", url, reply.status)
        if reply.status in (404, 410):
            raise DocumentWithdrawn(
                "This app does not publish its description. Tell the app's maker."
            )
    raise Unavailable("We could not read this app's description from its website. Try again soon.")
