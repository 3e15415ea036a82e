"""A stand-in for a model's API. The test reads each request, and decides on the reply."""

import json
import queue

import anyio
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tests.apps.home import PATIENCE


class Model:
    def __init__(self):
        self._turns = queue.Queue()
        self.app = Starlette(routes=[Route("/{path:path}", self._answer, methods=["POST"])])

    def next_turn(self):
        """Wait for a request that offers tools. Return it, and a function that takes the reply."""
        return self._turns.get(timeout=PATIENCE)

    async def _answer(self, request):
        body, reply = json.loads(await request.body() or "{}"), queue.Queue()
        if not body.get("tools"):  # a chore of the app's own, such as naming the chat
            return Response(status_code=400)
        self._turns.put((body, reply.put))
        while reply.empty():
            if await request.is_disconnected():
                return Response()
            await anyio.sleep(0.02)
        return Response("".join(map(_event, reply.get())), media_type="text/event-stream")


def _event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
