"""The README's commands, run in a shell, against a server that knows nothing of authsrv."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

from authsrv.core.clock import system_clock
from authsrv.domain.resources.resources import all_resources
from tests.guard.harness import Deployed
from tests.support.marks import sqlite_only
from tests.support.mcp import listen, result_of, serving, verdict
from tests.support.operations import port_of
from tests.support.programs import running

README = (Path(__file__).parents[2] / "README.md").read_text()


def plain_server(tips):
    mcp = MCPServer("Tips")

    @mcp.tool(annotations=ToolAnnotations(read_only_hint=True))
    def total() -> int:
        return sum(tips)

    @mcp.tool()
    def tip(usd: int) -> None:
        tips.append(usd)

    return mcp.streamable_http_app(stateless_http=True)


@sqlite_only
def test_three_commands_protect_a_running_server(make_site, tmp_path):
    tips, (listener, upstream) = [], listen()
    block = re.search(r"## Protect your own server.*?```sh\n(.*?)```", README, re.S)[1]
    install, init, serve = block.replace("http://127.0.0.1:3001", upstream).splitlines()
    assert install == "pip install ."  # tests/test_packaging.py installs the package
    site = make_site(resource=None, clock=system_clock)  # the owner's way into the same database
    port, path = port_of(site), f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shell = {"cwd": tmp_path, "env": {**os.environ, **site.environment, "PATH": path}}
    with serving(plain_server(tips), listener):
        subprocess.run(["sh", "-c", init], check=True, **shell)
        command = ["sh", "-c", f"exec {serve} --port {port}"]
        with running(command, port=port, log=tmp_path / "log", **shell):
            with site.node.session() as db:
                [resource] = all_resources(db)
            gateway = Deployed(site, SimpleNamespace(client_id=resource.id), site.url)
            with closing(gateway.http):
                reader, trader = gateway.connect("app", "mcp:read"), gateway.connect("app")
                assert verdict(gateway.call(None, "total")) == 401
                assert verdict(gateway.call(reader.token, "tip", {"usd": 5})) == 403
                reply = result_of(gateway.call(trader.token, "tip", {"usd": 5}))
                assert tips == []
                gateway.approve(json.loads(reply["content"][0]["text"])["approvalUrl"])
                assert verdict(gateway.call(trader.token, "tip", {"usd": 5})) == "ok"
                assert gateway.use(reader.token, "total") == {"result": 5}
