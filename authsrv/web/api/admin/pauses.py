"""The kill switch."""

from authsrv.core.bodies import Body
from authsrv.core.errors import about_field
from authsrv.domain.resources.models import Resource
from authsrv.domain.resources.resources import get_resource, paused_resources
from authsrv.domain.writes.pausing import pause_writes, resume_writes
from authsrv.web.api.endpoint import Auth, endpoint
from authsrv.web.context import db, now


class Servers(Body):
    resource: str | None = None
    """One server's URL. By default, all servers."""


class Paused(Body):
    paused: list[str]
    """The URLs of the servers whose writes are now paused."""


@endpoint("GET", "/admin/pause", Auth.ADMIN)
def admin_get_pause() -> Paused:
    """List the servers whose writes are paused."""
    return _paused()


@endpoint("POST", "/admin/pause", Auth.ADMIN)
def admin_pause(body: Servers) -> Paused:
    """Refuse every write from the next call on, and cancel open approval requests."""
    pause_writes(db(), _named(body), now())
    return _paused()


@endpoint("POST", "/admin/resume", Auth.ADMIN)
def admin_resume(body: Servers) -> Paused:
    """Let writes run again. An agent that its owner paused stays paused."""
    resume_writes(db(), _named(body), now())
    return _paused()


def _named(body: Servers) -> Resource | None:
    with about_field("resource"):
        return None if body.resource is None else get_resource(db(), body.resource)


def _paused() -> Paused:
    return Paused(paused=[resource.url for resource in paused_resources(db())])
