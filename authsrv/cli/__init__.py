"""The `authsrv` command.

Printing help must be quick, and so must a command that needs little. The modules here therefore
import only click and the standard library at the top, and each function imports what it uses.
"""

import atexit
import gc
from importlib import import_module
from typing import Any

import click

_COMMANDS = (
    "serve",
    "demo",
    "gateway",
    "check",
    "pause",
    "resume",
    "resource",
    "client",
    "agent",
    "user",
    "key",
    "admin-token",
    "sweep",
    "events",
    "webhook",
    "db",
    "manifest",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        module = "pause" if name == "resume" else name
        command: click.Command = getattr(import_module(f"authsrv.cli.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            if (message := _explain(error)) is None:
                raise
            raise click.ClickException(message) from None


def _explain(error: Exception) -> str | None:
    """Return what to tell the operator, or None if the error is a bug."""
    from sqlalchemy.exc import DBAPIError

    from authsrv.core.database import OUTAGES, reason_for
    from authsrv.core.errors import RequestError
    from authsrv.core.settings import SettingsError
    from authsrv.domain.connections.limit_fields import InvalidLimits

    if isinstance(error, InvalidLimits):
        faults = (f"--{name.replace('_', '-')}: {text}" for name, text in error.errors.items())
        return " ".join(faults)
    if isinstance(error, RequestError | SettingsError):
        return str(error)
    if isinstance(error, (DBAPIError, *OUTAGES)):
        return f"AUTHSRV_DATABASE_URL: {reason_for(error)}"
    return None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="authsrv")
def main() -> None:
    """An OAuth 2.1 server and connections portal for MCP servers that act for an agent."""
    # Python's last garbage collection would only free memory, and takes a seventh of a command.
    atexit.register(gc.freeze)
