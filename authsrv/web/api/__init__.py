"""The JSON API under /api/v1, for MCP servers and for agents without a browser."""

from authsrv.web.api import access, keys, openapi, writes  # noqa: F401 (they add routes)
from authsrv.web.api.endpoint import blueprint

__all__ = ["blueprint"]
