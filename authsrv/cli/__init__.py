"""The `authsrv` command. Each subcommand is imported only when it runs, so all start quickly."""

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
        from sqlalchemy.exc import DBAPIError

        from authsrv.core.database import OUTAGES, reason_for
        from authsrv.core.errors import Refusal
        from authsrv.core.settings import SettingsError
        from authsrv.domain.connections.limit_fields import InvalidLimits

        try:
            return super().invoke(ctx)
        except InvalidLimits as error:
            faults = (f"--{name.replace('_', '-')}: {text}" for name, text in error.errors.items())
            raise click.ClickException(" ".join(faults)) from None
        except (Refusal, SettingsError) as error:
            raise click.ClickException(str(error)) from None
        except (DBAPIError, *OUTAGES) as error:
            raise click.ClickException(f"AUTHSRV_DATABASE_URL: {reason_for(error)}") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="authsrv")
def main() -> None:
    """An OAuth 2.1 server and connections portal for MCP servers that act for an agent."""
