"""Where an app runs: an empty home folder, a bare environment, and no network but loopback."""

import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import termios
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.site import eventually

PACKAGES = Path(__file__).parent / "node_modules"
PATIENCE = 90  # seconds, which is longer than a call waits for the owner
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")


class Home(ExitStack):
    """Closing it stops every program that it has started. Their output is in `output`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.output, self._followed = folder, folder / "output", 0
        self.output.touch()
        self._links = self.write("links", "")
        browser = self.write("bin/browser", f'#!/bin/sh\necho "$1" >> "{self._links}"\n')
        browser.chmod(0o700)
        browser.with_name("xdg-open").symlink_to(browser)
        path = [browser.parent, PACKAGES / ".bin", Path(shutil.which("node")).parent, os.defpath]
        self.env = {
            "HOME": str(folder),
            "TMPDIR": str(self.write("tmp/.keep", "").parent),
            "PATH": os.pathsep.join(map(str, path)),
            "TERM": "xterm-256color",
            "BROWSER": str(browser),
            # With no address at all, an app would look for the real user's keychain.
            "DBUS_SESSION_BUS_ADDRESS": f"unix:path={folder}/no-bus",
        }

    def write(self, name, content):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def start(self, *command, **streams):
        if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
            raise RuntimeError(f"An app could reach the network by {others}. Use `make test-apps`.")
        with self.output.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | streams
            process = subprocess.Popen(
                command, env=self.env, cwd=self.folder, start_new_session=True, **streams
            )
        self.callback(stop, process)
        return process

    def run(self, *command):
        assert self.start(*command).wait(PATIENCE) == 0

    def start_in_terminal(self, *command):
        """Return the process, and a function that types into its terminal."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (50, 200))
        process = self.start(*command, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)

        def copy():
            with self.output.open("ab", buffering=0) as output, suppress(OSError):
                while shown := os.read(ours, 65536):
                    output.write(shown)
            os.close(ours)

        threading.Thread(target=copy, daemon=True).start()
        return process, lambda keys: os.write(ours, keys.encode())

    def printed(self, after=0):
        return _ESCAPES.sub("", self.output.read_bytes()[after:].decode(errors="replace"))

    def unfollowed_links(self):
        """The addresses that apps have opened in the browser, and that nobody has looked at."""
        return self._links.read_text().splitlines()[self._followed :]

    def next_link(self):
        link = eventually(self.unfollowed_links, PATIENCE)[0]
        self._followed += 1
        return link


def stop(process):
    """Each process leads a group of its own, so this reaches its children too."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
