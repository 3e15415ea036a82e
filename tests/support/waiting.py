"""Seeing which calls are waiting for an answer, on any node in this process."""

from contextlib import contextmanager
from unittest import mock

from authsrv.domain.writes.waiting import Answers


class _WriteIds(list):
    ever = 0  # how many calls have begun to wait


@contextmanager
def waiting_calls():
    """Yield a list that always holds the write id of each waiting call."""
    waiting, wait = _WriteIds(), Answers.wait

    async def noted(answers, write_id):
        waiting.ever += 1
        waiting.append(write_id)
        try:
            await wait(answers, write_id)
        finally:
            waiting.remove(write_id)

    with mock.patch.object(Answers, "wait", noted):
        yield waiting
