"""One driver for each app. Its methods block, as the app's own commands do.

`sign_in` returns once someone has answered in the browser. `open` starts a chat, and `call` calls
a tool in it and returns the text that the app hands to its model. `give_up_after` shortens the
time that the next chat allows a tool call.
"""

import json
import secrets
import select
import subprocess
import time

from tests.apps.home import PACKAGES, PATIENCE, stop
from tests.support.programs import missing
from tests.support.site import eventually

DUMMY_KEY = "not-a-real-key"
TIMED_OUT = "The call timed out."
_MOVABLE_CLOCK = """
const { existsSync } = require("fs"), now = Date.now;
Date.now = () => now() + (existsSync(`${__dirname}/later`) ? 3600_000 : 0);
"""


class Driver:
    document = None  # the client ID metadata document that the app names, if it does
    # What it tells its model after a 403 and after a revoke. None: it opens the browser instead.
    lacking_access = revoked = None
    chat, seconds = None, PATIENCE

    def __init__(self, home, url, model):
        self.home, self.url, self.model = home, url, model
        self.install()

    def install(self):
        pass

    def give_up_after(self, seconds):
        self.seconds = seconds

    def skip_an_hour(self):
        """Most apps need no telling, because they refresh when they get a 401."""

    def close(self):
        if self.chat:
            stop(self.chat)


class ModelDriver(Driver):
    """An app that gets its tool calls from a model, and whose chat lasts while the model asks."""

    def open(self):
        self.close()
        self.chat = self.home.start(*self.command)
        self.request, self._reply = self.model.next_turn()

    def call(self, tool, **arguments):
        self._reply(self.tool_call(f"call_{secrets.token_hex(8)}", tool, arguments))
        self.request, self._reply = self.model.next_turn()
        return self.tool_result()


def _document(client_id, name):
    redirects = ["http://localhost/callback", "http://127.0.0.1/callback"]
    return {
        "client_id": client_id,
        "client_name": name,
        "redirect_uris": redirects,
        "grant_types": ["authorization_code", "refresh_token"],
        "token_endpoint_auth_method": "none",
    }


def _text(content):
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


class ClaudeCode(ModelDriver):
    document = _document("https://claude.ai/oauth/claude-code-client-metadata", "Claude Code")
    # The package's own launcher, for when its install script has not run.
    claude = ("node", PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs")
    command = (*claude, "-p", "go", "--tools", "", "--allowedTools", "mcp__paper")
    lacking_access = "needs additional permissions .* run /mcp to re-authenticate"
    revoked = "needs you to sign in again"

    def install(self):
        self.home.env |= {
            "ANTHROPIC_API_KEY": DUMMY_KEY,
            "ANTHROPIC_BASE_URL": self.model.url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "ENABLE_TOOL_SEARCH": "false",
        }
        self.home.run(*self.claude, "mcp", "add", "--transport", "http", "paper", self.url)

    def sign_in(self):
        process, _ = self.home.start_in_terminal(*self.claude, "mcp", "login", "paper")
        assert process.wait(PATIENCE) == 0

    def give_up_after(self, seconds):
        self.home.env["MCP_TOOL_TIMEOUT"] = str(seconds * 1000)

    def tool_call(self, call_id, tool, arguments):
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{call_id}", "role": "assistant", "content": [], "usage": usage}
        use = {"type": "tool_use", "id": call_id, "name": f"mcp__paper__{tool}", "input": {}}
        given = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        return [
            {"type": "message_start", "message": message | {"model": self.request["model"]}},
            {"type": "content_block_start", "index": 0, "content_block": use},
            {"type": "content_block_delta", "index": 0, "delta": given},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage},
            {"type": "message_stop"},
        ]

    def tool_result(self):
        said = [each["content"] for each in self.request["messages"] if each["role"] == "user"]
        return _text(next(p["content"] for p in said[-1] if p["type"] == "tool_result"))


class Codex(ModelDriver):
    document = _document("https://chatgpt.com/oauth/codex/client.json", "Codex")
    command = ("codex", "exec", "--skip-git-repo-check", "go")
    lacking_access = "raise this connection's access at http.*/connections/con_"
    revoked = "Authentication required"

    def install(self):
        self.home.env["STAND_IN_KEY"] = DUMMY_KEY
        settings = f"""
            model = "stand-in"
            model_provider = "stand-in"
            chatgpt_base_url = "{self.model.url}"
            check_for_update_on_startup = false
            mcp_oauth_credentials_store = "file"
            analytics.enabled = false
            otel.metrics_exporter = "none"

            [model_providers.stand-in]
            name = "Stand-in"
            base_url = "{self.model.url}"
            env_key = "STAND_IN_KEY"
            wire_api = "responses"

            [mcp_servers.paper]
            url = "{self.url}"
            required = true
            default_tools_approval_mode = "approve"
        """
        self.home.write(".codex/config.toml", settings)

    def sign_in(self):
        self.home.run("codex", "mcp", "login", "paper")

    def give_up_after(self, seconds):
        self.command += ("--config", f"mcp_servers.paper.tool_timeout_sec={seconds}")

    def tool_call(self, call_id, tool, arguments):
        call = {"type": "function_call", "call_id": call_id, "arguments": json.dumps(arguments)}
        named = {"namespace": "mcp__paper", "name": tool}
        return [
            {"type": "response.output_item.done", "item": call | named},
            {"type": "response.completed", "response": {"id": f"resp_{call_id}"}},
        ]

    def tool_result(self):
        return _text([each["output"] for each in self.request["input"] if "output" in each][-1])


class GeminiCli(ModelDriver):
    command = ("gemini", "--model", "gemini-2.5-pro", "-p", "go")
    lacking_access = "raise its access at http.*/connections"
    revoked = "revoked.* sign in again"

    def install(self):
        clock = self.home.write("clock.cjs", _MOVABLE_CLOCK)
        self.home.env |= {
            "GEMINI_API_KEY": DUMMY_KEY,
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
            "GEMINI_FORCE_FILE_STORAGE": "true",
            "NODE_OPTIONS": f"--require {clock}",
            "DISPLAY": "none",  # without one, it opens no browser
        }
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "security": {
                "auth": {"selectedType": "gemini-api-key"},
                "folderTrust": {"enabled": False},
            },
        }
        self.home.write(".gemini/settings.json", settings)
        self._add()

    def _add(self, *options):
        usual = ("--transport", "http", "--scope", "user", "--trust")
        self.home.run("gemini", "mcp", "add", *usual, *options, "paper", self.url)

    def give_up_after(self, seconds):
        self._add("--timeout", str(seconds * 1000))

    def skip_an_hour(self):
        """It refreshes by its own clock, and never on a 401."""
        self.home.write("later", "")

    def sign_in(self):
        start = self.home.output.stat().st_size
        process, press = self.home.start_in_terminal("gemini")

        def once_shown(text):
            eventually(lambda: text in self.home.printed(start), PATIENCE)
            time.sleep(0.5)  # it takes keys that come at once for pasted text

        once_shown("Type your message")
        press("/mcp")
        once_shown("Manage configured")  # until its commands have loaded, it asks the model instead
        press(" auth paper")
        once_shown("/mcp auth paper")
        press("\r")
        once_shown("Do you want to continue")
        press("\r")
        once_shown("Successfully authenticated")
        stop(process)

    def tool_call(self, call_id, tool, arguments):
        call = {"functionCall": {"id": call_id, "name": f"mcp_paper_{tool}", "args": arguments}}
        content = {"role": "model", "parts": [call]}
        return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]

    def tool_result(self):
        [text] = self.request["contents"][-1]["parts"][0]["functionResponse"]["response"].values()
        return text


class McpRemote(Driver):
    """The test stands for the app that runs it, and speaks JSON-RPC on its standard input."""

    def sign_in(self):
        self.open()

    def open(self):
        self.close()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.chat = self.home.start("mcp-remote", self.url, **pipes)
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
        hello["clientInfo"] = {"name": "tests", "version": "1"}
        assert "result" in self._ask("initialize", hello, PATIENCE)
        self._send(method="notifications/initialized")

    def call(self, tool, **arguments):
        reply = self._ask("tools/call", {"name": tool, "arguments": arguments}, self.seconds)
        return reply["error"]["message"] if "error" in reply else _text(reply["result"]["content"])

    def _ask(self, method, params, seconds):
        self._send(id=(asked := secrets.token_hex(8)), method=method, params=params)
        while select.select([self.chat.stdout], [], [], seconds)[0]:
            if (reply := json.loads(self.chat.stdout.readline())).get("id") == asked:
                return reply
        self._send(method="notifications/cancelled", params={"requestId": asked})
        return {"error": {"message": TIMED_OUT}}

    def _send(self, **message):
        self.chat.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


class Inspector(Driver):
    """Its command line, which runs anew for each call."""

    lacking_access = "returned AUTHORIZED without authorization code"  # it refreshes, and gives up

    def install(self):
        node = subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"])
        if int(node) < 22:
            missing("Inspector needs Node.js 22 or later")
        self.home.env |= {"MCP_AUTO_OPEN_ENABLED": "true", "MCP_INSPECTOR_SECRET_STORE": "file"}

    def sign_in(self):
        self._run("--relogin", "--method", "tools/list")

    def open(self):
        pass

    def call(self, tool, **arguments):
        named = ("--tool-name", tool, "--tool-args-json", json.dumps(arguments))
        return self._run("--method", "tools/call", *named)

    def _run(self, *options):
        command = ("mcp-inspector", "--cli", self.url, "--transport", "http", *options)
        process = self.home.start(*command, stdout=subprocess.PIPE)
        try:
            printed, _ = process.communicate(timeout=self.seconds)
        except subprocess.TimeoutExpired:  # it has no option for this, so its user stops it
            stop(process)
            return TIMED_OUT
        if not printed:
            return self.home.printed().splitlines()[-1]  # its error
        return _text(json.loads(printed).get("content", ""))


DRIVERS = [ClaudeCode, Codex, GeminiCli, McpRemote, Inspector]
