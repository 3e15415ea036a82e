"""What has happened, for a system that keeps its own copy."""

from authsrv.domain.admin import activity
from authsrv.domain.admin.activity import EventFeed, FeedQuery, WriteFeed
from authsrv.web.api.endpoint import Auth, endpoint
from authsrv.web.context import db, now


@endpoint("GET", "/admin/events", Auth.ADMIN)
def admin_list_events(query: FeedQuery) -> EventFeed:
    """Read events, oldest first, by a cursor that misses none."""
    return activity.list_events(db(), query)


@endpoint("GET", "/admin/writes", Auth.ADMIN)
def admin_list_writes(query: FeedQuery) -> WriteFeed:
    """Read writes by a cursor that misses none. A write comes again whenever it is moved on."""
    return activity.list_writes(db(), query, now())
