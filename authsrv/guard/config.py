"""The lines that `authsrv resource add` prints, and the metadata that tells apps of a resource."""

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from authsrv.guard.protocol.pinned import read_dotenv
from authsrv.guard.protocol.urls import split_secure_url, without_query

METADATA_PATH = "/.well-known/oauth-protected-resource"


class Config(BaseModel, frozen=True, hide_input_in_errors=True, str_strip_whitespace=True):
    issuer: str
    resource: str
    client_id: str
    client_secret: str = Field(repr=False)
    internal_url: str | None = None  # where to reach authsrv, if not at its issuer

    @model_validator(mode="before")
    @classmethod
    def _with_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        """What is not given comes from the environment, or else from `.env`."""
        variables = {
            name.lower().removeprefix("authsrv_"): value
            for name, value in (*read_dotenv().items(), *os.environ.items())
            if value and name.lower().startswith("authsrv_")
        }
        return variables | given

    @field_validator("issuer", "resource")
    @classmethod
    def _as_authsrv_reads_it(cls, url: str) -> str:
        if "?" in url:
            raise ValueError("must be the URL as `authsrv resource add` printed it")
        return without_query(split_secure_url(url))

    @field_validator("internal_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None:
            parts, is_plain = urlsplit(url), url.isascii() and set(url).isdisjoint('?#" \\')
            if not (is_plain and parts.scheme in ("http", "https") and parts.hostname):
                raise ValueError("must be a plain URL that starts with http:// or https://")
        return url and url.rstrip("/")


def resource_metadata(url: str, name: str, issuer: str, scopes: Sequence[str]) -> dict[str, Any]:
    """Return the document that authsrv and the guard both serve at `METADATA_PATH` (RFC 9728)."""
    return {
        "resource": url,
        "resource_name": name,
        "authorization_servers": [issuer],
        "scopes_supported": scopes,
        "bearer_methods_supported": ["header"],
    }


def from_environment() -> Config:
    """Stop with one line that names the setting, if one is missing or wrong."""
    try:
        return Config.model_validate({})
    except ValidationError as error:
        fault = error.errors()[0]
        problem = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            problem = "is not set: `authsrv resource add URL` prints it"
        raise SystemExit(f"AUTHSRV_{str(fault['loc'][0]).upper()} {problem}.") from None
