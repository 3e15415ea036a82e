"""The admin API under /api/v1/admin, for the operator's own backend."""

from authsrv.web.api.admin import activity, connections, logins, pauses, users  # noqa: F401 (routes)
