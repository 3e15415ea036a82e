"""The Python file that a gateway's file names as `code`.

Its functions run inside authsrv, whose event loop serves every caller. So each call of one gets a
thread and an event loop of its own, where even a blocking call in a coroutine holds up no other.
"""

import asyncio
import functools
import inspect
import secrets
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import anyio.to_thread

from authsrv.gateway.file import GatewayFile, Mistake
from authsrv.gateway.masking import Mask
from authsrv.guard.http.shares import MOST_OPEN_EACH
from authsrv.guard.policy.refusals import Detached, Refusal, RpcError
from authsrv.guard.protocol.pinned import read_pinned

SECONDS = 10

# Calls of one function: more than one account can make at once. There must be a limit, because
# a thread that has run out of time cannot be stopped.
_MOST_RUNNING = 4 * MOST_OPEN_EACH


class OperatorCode:
    def __init__(self, folder: Path, file: GatewayFile, mask: Mask) -> None:
        """`folder` is the gateway file's, and so the one that its paths are relative to."""
        self.folder, self.mask, self._name = folder, mask, file.code
        self._seconds = min(SECONDS, file.timeout)
        self._module = self._load(folder / file.code) if file.code else None

    def function(self, name: str, *key: str, takes: int | None = None) -> Callable[..., Any]:
        """Return the function that the file names at `key`, which `takes` so many values."""
        if self._module is None:
            advice = (
                f'Add code = "FILE.py" above the first [table], and define {name} in that file.'
            )
            raise Mistake(key, advice)
        if not callable(function := vars(self._module).get(name)):
            raise Mistake(key, f"{self._name} has no function named {name}.")
        try:
            if takes is not None:
                inspect.signature(function).bind(*range(takes))
        except TypeError:
            raise Mistake(key, f"{name} must take exactly {takes} argument.") from None
        return self._isolated(function)

    def _load(self, source: Path) -> ModuleType:
        module = ModuleType(f"authsrv_gateway_code_{secrets.token_hex(4)}")
        module.__file__ = str(source)
        sys.modules[module.__name__] = module  # where dataclasses and pydantic look for it
        if (folder := str(source.parent.resolve())) not in sys.path:
            sys.path.append(folder)  # so that it can import its neighbours, as a script can
        try:
            exec(compile(read_pinned(source), source, "exec"), vars(module))  # noqa: S102
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {each.lineno}" for each in frames if each.filename == str(source)]
            cause = f"{self._name}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
            raise Mistake(("code",), self.mask.text(cause)) from None
        return module

    def _isolated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        places = threading.BoundedSemaphore(_MOST_RUNNING)

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not places.acquire(blocking=False):
                raise RuntimeError(f"{_MOST_RUNNING} calls of this function have not returned.")
            try:
                result = function(*args, **kwargs)
                if inspect.isawaitable(result):
                    return asyncio.run(asyncio.wait_for(result, self._seconds))
                return result
            except (Refusal, RpcError, Detached):
                raise
            except BaseException:  # `sys.exit()` too, which would stop the worker
                raise RuntimeError(self.mask.text(traceback.format_exc())) from None
            finally:
                places.release()

        @functools.wraps(function)
        async def isolated(*args: Any, **kwargs: Any) -> Any:
            unshared = anyio.CapacityLimiter(1)
            async with asyncio.timeout(self._seconds):
                return await anyio.to_thread.run_sync(
                    run, args, kwargs, abandon_on_cancel=True, limiter=unshared
                )

        return isolated
