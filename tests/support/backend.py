"""The example backend on loopback, with ways to change its agents and to make it fail."""

import json
import threading
from collections import Counter
from contextlib import contextmanager

from flask import request
from werkzeug.serving import WSGIRequestHandler, make_server

from examples.backend import create_app


class _Quiet(WSGIRequestHandler):
    def log_request(self, *_):
        pass


class ExampleBackend:
    """A context manager. `calls` counts requests by path, as in `calls["/owners"]`."""

    token = "test-backend-token"

    def __init__(self):
        self._app = create_app()
        self._app.config["AGENTS_TOKEN"] = self.token
        self._app.before_request(self._interfere)
        self.agents = self._app.config["AGENTS"]
        self.calls = Counter()
        self._arrived = threading.Condition()
        self._awake = threading.Event()
        self._awake.set()
        self._answer = None

    def __enter__(self):
        self._start(0)
        self.url = f"http://127.0.0.1:{self._server.port}"
        return self

    def __exit__(self, *error):
        self._stop()

    def put(self, agent_id, *owners, name="Atlas"):
        """Add an agent, or give it other owners."""
        self.agents.setdefault(agent_id, {"name": name})["owners"] = list(owners)

    def remove(self, agent_id):
        del self.agents[agent_id]

    def clear(self):
        self.agents.clear()
        self.calls.clear()

    def wait_for_call(self, path, count=1):
        with self._arrived:
            assert self._arrived.wait_for(lambda: self.calls[path] >= count, 10), self.calls

    @contextmanager
    def down(self):
        """Connections are refused."""
        self._stop()
        try:
            yield
        finally:
            self._start(self._server.port)

    @contextmanager
    def slow(self):
        """Requests are counted, then held until the block ends."""
        self._awake.clear()
        try:
            yield
        finally:
            self._awake.set()

    @contextmanager
    def answering(self, body=b"<h1>Back soon</h1>", status=200, headers=()):
        """Every request gets this: bytes as they are, anything else as JSON."""
        self._answer = (body if isinstance(body, bytes) else json.dumps(body), status, headers)
        try:
            yield
        finally:
            self._answer = None

    def _interfere(self):
        with self._arrived:
            self.calls[request.path] += 1
            self._arrived.notify_all()
        self._awake.wait()
        return self._answer

    def _start(self, port):
        self._server = make_server("127.0.0.1", port, self._app, True, request_handler=_Quiet)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True)
        self._thread.start()

    def _stop(self):
        self._server.shutdown()
        self._thread.join()
