"""Registering MCP servers, and telling which one a request means."""

import re
from datetime import datetime
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from authsrv.core.db.engine import lock
from authsrv.core.errors import Forbidden, NotFound, RequestError
from authsrv.core.events import Actor, EventKind, record
from authsrv.core.secrets import digest, matches, new_id, new_secret
from authsrv.core.text import parse_name
from authsrv.domain.resources.models import DEFAULT_SCOPES, Resource, Scopes, is_paused
from authsrv.guard.protocol.urls import origin, split_secure_url, without_query

KEY_PREFIX_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,31}$"


class NotListed(Forbidden):
    message = (
        "This server is only for the agents that its operator has listed, each with its owner."
    )


class InvalidTarget(RequestError):
    code = "invalid_target"  # RFC 8707 §2


class Secrets(NamedTuple):
    """The digests that a resource may authenticate with."""

    resource_id: str
    current: bytes
    old: bytes | None
    old_until: datetime | None

    def accept(self, secret: str, now: datetime) -> bool:
        return matches(secret, self.current) or (
            self.old_until is not None and now < self.old_until and matches(secret, self.old)
        )


def canonical_url(url: str) -> str:
    """Return the URL without the trailing slash or query string that some apps add."""
    try:
        parts = split_secure_url(url.strip().partition("?")[0])
    except ValueError as error:
        raise InvalidTarget(f"The server's URL {error}.") from None
    return without_query(parts)


def all_resources(db: Session, *which: ColumnElement[bool]) -> list[Resource]:
    present = select(Resource).where(Resource.removed_at.is_(None), *which)
    return list(db.scalars(present.order_by(Resource.url)))


def paused_resources(db: Session) -> list[Resource]:
    return all_resources(db, is_paused(Resource.id))


def add_resource(
    db: Session, url: str, now: datetime, *, name: str | None = None, scopes: Scopes | None = None
) -> tuple[Resource, str]:
    url = canonical_url(url)
    if all_resources(db, Resource.url == url):
        raise RequestError(
            f"{url} is already registered. `authsrv resource rotate` makes a new secret."
        )
    resource = Resource(
        id=new_id("res"),
        url=url,
        name=parse_name(name, "a name") if name else urlsplit(url).netloc,
        scopes=scopes or DEFAULT_SCOPES,
        created_at=now,
    )
    secret = rotate_secret(resource)
    db.add(resource)
    record(db, EventKind.RESOURCE_ADDED, Actor.OPERATOR, now, resource=url)
    return resource, secret


def rotate_secret(resource: Resource, overlap_until: datetime | None = None) -> str:
    secret = new_secret("rs")
    resource.old_secret_digest = resource.secret_digest if overlap_until else None
    resource.old_secret_until = overlap_until
    resource.secret_digest = digest(secret)
    return secret


def set_key_prefix(resource: Resource, text: str | None) -> None:
    """Set how the resource's new keys begin. With None, they begin in the default way."""
    if text is not None and not re.fullmatch(KEY_PREFIX_PATTERN, text := text.strip()):
        raise RequestError(
            "A key prefix is up to 32 letters, digits, - and _, and begins with a letter or digit."
        )
    resource.key_prefix = text


def get_resource(db: Session, url: str) -> Resource:
    """Return the resource that an operator names by its exact URL."""
    wanted = canonical_url(url)
    if not (found := all_resources(db, Resource.url == wanted)):
        raise NotFound(f"{wanted} is not registered. See `authsrv resource list`.")
    return found[0]


def lock_for_change(db: Session, url: str) -> Resource:
    """Lock the resource at this URL, which waits for any connection that is being opened to it."""
    resource = get_resource(db, url)
    lock(db, Resource, Resource.id == resource.id)
    return resource


def find_resource(db: Session, url: str) -> Resource | None:
    """Return the resource that is at this canonical URL, or else one that has moved from it."""
    resources = all_resources(db)
    return next((r for r in resources if r.url == url), None) or _moved_from(resources, url)


def named_or_only_resource(db: Session, url: str | None) -> Resource | None:
    """Return the resource at this URL or, with no URL, the only one. Return None if unclear."""
    found = [get_resource(db, url)] if url else all_resources(db)
    return found[0] if len(found) == 1 else None


def matches_resource(requested: str, url: str) -> bool:
    """Return whether a `resource` parameter can name this URL: in full, or by its bare origin."""
    return canonical_url(requested) in (url, origin(urlsplit(url)))


def resolve_resource(resources: list[Resource], requested: str | None) -> Resource:
    if requested:
        exact = [resource for resource in resources if resource.url == canonical_url(requested)]
        # A former URL opens no new connection, because someone else may have its host by now.
        if not exact and (moved := _moved_from(resources, canonical_url(requested))):
            raise InvalidTarget(f"That MCP server has moved. Connect to {moved.url} instead.")
        resources = exact or [r for r in resources if matches_resource(requested, r.url)]
    if len(resources) > 1:
        raise InvalidTarget("More than one server could be meant. Send its full URL as resource.")
    if not resources:
        raise InvalidTarget("That MCP server is not registered here. Check its URL.")
    return resources[0]


def resource_to_describe(
    resources: list[Resource], host: str, path: str
) -> tuple[Resource, str] | None:
    """Return the resource that a metadata request means, and the URL that its app knows it by.

    An app compares that URL with the one it calls before it refreshes, so it may be a former one.
    If no URL is just this one, match by path, and then by host.
    """
    host, path = _address(host, path)
    current = [(r, r.url) for r in resources]
    former = [(r, url) for r in resources for url in r.former_urls or ()]
    for resource, url in current + former:
        if _address_of(url) == (host, path):
            return resource, url
    at_path = [(r, url) for r, url in current if path in ("", _address_of(url)[1])]
    found = [(r, url) for r, url in at_path if urlsplit(url).netloc == host] or at_path
    return found[0] if len(found) == 1 else None


def _moved_from(resources: list[Resource], url: str) -> Resource | None:
    moved = (r for r in resources if url in (r.former_urls or ()))
    return max(moved, key=lambda resource: resource.created_at, default=None)


def _address(host: str, path: str) -> tuple[str, str]:
    return re.sub(r":(80|443)$", "", host.lower()), path.strip("/")


def _address_of(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return _address(parts.netloc, unquote(parts.path))
