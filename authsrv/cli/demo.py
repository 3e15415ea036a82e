import click

from authsrv.cli.console import port_option


@click.command()
@port_option
@click.option("--public-url", metavar="URL", help="The address of an HTTPS tunnel to that port.")
@click.option("--try", "with_tour", is_flag=True, help="Also sign in, read, trade and revoke.")
def demo(port: int, public_url: str | None, with_tour: bool) -> None:
    """Run authsrv and a paper-trading MCP server on one port."""
    try:
        from authsrv.demo.host import run
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"The demo needs the mcp extra ({error.name} is missing)."
            ' In a clone of authsrv, run: pip install ".[mcp]"'
        ) from None
    run(port, public_url, with_tour=with_tour)
