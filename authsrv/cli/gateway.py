"""`authsrv gateway`: prepare the file that `authsrv serve --gateway` takes."""

import re

import click
from pydantic import ValidationError

from authsrv.core.errors import about_field
from authsrv.domain.keys.key_file import read_owner_or_user
from authsrv.gateway.file import GatewayFile
from authsrv.gateway.masking import is_named_as_secret, is_secret_setting
from authsrv.gateway.starter import Starter


@click.group()
def gateway() -> None:
    """Guard an MCP server without changing it."""


@gateway.command()
@click.argument("server", nargs=-1, required=True, metavar="URL | -- COMMAND...")
@click.option(
    "--owner",
    metavar="IDENTITY",
    help="Whose account the server holds, such as ada@example.com. Nobody else may use it.",
)
@click.option(
    "--multi-tenant", is_flag=True, help="The server keeps each agent's money apart by itself."
)
@click.option(
    "--env",
    "variables",
    multiple=True,
    metavar="NAME",
    help="A variable that the command needs. Its value comes from the environment or .env, and"
    " stays out of the file. Repeatable.",
)
@click.option(
    "--header",
    "-H",
    "headers",
    multiple=True,
    metavar="'NAME: VALUE' | NAME=VARIABLE",
    help="A header that the server needs. With NAME=VARIABLE, its value comes from the"
    " environment or .env and stays out of the file. Repeatable.",
)
@click.option(
    "--accept-reads", is_flag=True, help="Make reads of the tools whose names suggest one."
)
def init(
    server: tuple[str, ...],
    owner: str | None,
    multi_tenant: bool,
    variables: tuple[str, ...],
    headers: tuple[str, ...],
    accept_reads: bool,
) -> None:
    """Print a gateway file for the MCP server that runs at URL, or that COMMAND starts on stdio.

    Each tool is a write, unless it declares readOnlyHint. Save the file in this folder, read it,
    and run `authsrv serve --gateway FILE`.
    """
    is_url = len(server) == 1 and ":" in server[0]
    if (owner is not None and multi_tenant) or not (is_url or owner or multi_tenant):
        raise click.UsageError(
            "Give --owner IDENTITY if the server holds one person's account, or else --multi-tenant"
            " if it keeps each agent's money apart. A URL begins with http:// or https://."
        )
    if owner is not None:
        with about_field("--owner"):
            owner = read_owner_or_user(owner).removeprefix("email:")
    given = {
        **({"upstream": server[0]} if is_url else {"command": _without_secrets(server)}),
        "multi_tenant": multi_tenant,
        "env": dict(map(_variable, variables)),
        "headers": dict(map(_header, headers)),
    }
    try:
        file = GatewayFile.model_validate(given)
    except ValidationError as error:
        advice = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise click.BadParameter(advice, param_hint="URL") from None
    starter = Starter(file, owner, accept_reads=accept_reads)
    click.echo(starter.text().encode(), nl=False)  # TOML is UTF-8, whatever the terminal's encoding
    for note in starter.notes():
        click.echo(note, err=True)


def _without_secrets(command: tuple[str, ...]) -> list[str]:
    for word in command:
        found = re.match(r"(-[\w-]+)$|([\w-]+)=", word)
        is_secret = is_named_as_secret if word.startswith("-") else is_secret_setting
        if found and is_secret(name := found[1] or found[2]):
            raise click.UsageError(
                f"{name} would put a secret in the file. Give it to the server with --env NAME."
            )
    return list(command)


def _variable(name: str) -> tuple[str, object]:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise click.BadParameter("give only its name, and export its value", param_hint="--env")
    return name, {"env": name}


def _header(option: str) -> tuple[str, object]:
    if found := re.fullmatch(r"([^:=]+):(.*\S.*)", option, re.DOTALL):
        return found[1], found[2]
    if found := re.fullmatch(r"([^:=]+)=([A-Za-z_]\w*)", option):
        return found[1], {"env": found[2]}
    raise click.BadParameter("write 'NAME: VALUE' or NAME=VARIABLE", param_hint="--header")
