"""A cap on the threads that one outside service can keep waiting."""

import threading

from authsrv.core.errors import Unavailable

WIDTH = 16


class Bulkhead:
    """Refuses a call when too many are waiting, so a hung service cannot take every thread."""

    def __init__(self) -> None:
        self._places = threading.BoundedSemaphore(WIDTH)

    def __enter__(self) -> None:
        if not self._places.acquire(blocking=False):
            raise Unavailable("We are waiting on another service. Try again in a moment.")

    def __exit__(self, *_: object) -> None:
        self._places.release()
