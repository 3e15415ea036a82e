"""What the demo prints."""

import json

from rich.console import Console
from rich.text import Text

from authsrv.core.node import Node
from authsrv.demo.deployment import server_url

# A command or link that is folded cannot be copied.
console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)


def banner(node: Node, port: int) -> None:
    url = server_url(node.settings)
    heading("authsrv demo", "is running, with paper money. Ctrl-C stops it.")
    _row("MCP server", url)
    _row("Connections", node.url("/connections"))
    _row("Data", str(node.settings.data_dir), style="")
    console.print()
    _row("Claude Code", f"claude mcp add --transport http paper {url}")
    _row("", "then /mcp in Claude Code, to sign in", style="dim")
    _row("Cursor", json.dumps({"mcpServers": {"paper": {"url": url}}}))
    _row("", "in ~/.cursor/mcp.json", style="dim")
    if node.settings.on_loopback:
        _row("Hosted apps", f"cloudflared tunnel --url http://127.0.0.1:{port}")
        _row("", "or any HTTPS tunnel; restart with --public-url ITS_URL", style="dim")
    else:
        _row("Hosted apps", "Add the MCP server as a connector in Claude or ChatGPT", style="")
        _row("", f"your tunnel must lead to http://127.0.0.1:{port}", style="dim")
    console.print()
    say(how_to_sign_in(node))


def how_to_sign_in(node: Node) -> str:
    if node.prints_codes:
        return "Sign in with any email address. No mail is sent: the code appears here."
    return "Sign in with your email address. The code is sent there."


def heading(title: str, rest: str = "") -> None:
    console.print(Text.assemble("\n  ", (title, "bold"), rest and f" {rest}", "\n"))


def say(line: str, style: str = "") -> None:
    console.print(f"  {line}", style=style)


def _row(label: str, value: str, style: str = "cyan") -> None:
    console.print(Text.assemble(f"  {label:13}", (value, style)))
