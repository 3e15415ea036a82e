"""Read-only calls to the chains that the operator gave an RPC for.

An RPC's URL often holds a key, and its error texts may echo it, so messages here quote neither.
A revert is only data: unlike web3, this never fetches a URL that a contract names (ERC-3668).
"""

import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from authsrv.core.clock import Clock, system_clock
from authsrv.core.errors import Unavailable
from authsrv.core.outbound.fetch import FetchError
from authsrv.core.outbound.resilience import Throttle

log = logging.getLogger(__name__)

GAS = 3_000_000  # room to deploy a smart wallet and check a passkey's signature in it
_BATCH_SIZES = (50, 10, 3, 1)  # RPCs limit batch size, and each reports it differently
_MAX_REPLY_BYTES = 256 * 1024
_EXECUTION_FAILED = re.compile(r"revert|out ?of ?gas|invalid ?opcode|vm execution error", re.I)


@dataclass(frozen=True)
class EthCall:
    to: str | None  # None runs `data` as a contract's constructor
    data: bytes
    block: int | None = None  # None means the newest block


@dataclass(frozen=True)
class Reverted:
    """The result of a call that the contract rejected, or that ran out of gas."""

    data: bytes


CallResult = bytes | Reverted | None  # None means that the RPC itself failed


class Chains:
    def __init__(
        self, rpc_urls: Mapping[int, object], *, seconds: float = 8.0, clock: Clock = system_clock
    ) -> None:
        self._urls = {chain_id: str(url) for chain_id, url in rpc_urls.items()}
        self._seconds = seconds
        self.ids = tuple(sorted(rpc_urls))
        self.throttles: dict[int, Throttle] = defaultdict(lambda: Throttle(clock))

    def connect(self, chain_id: int) -> "Rpc":
        """Return a client for the chain. All the requests made through it share one deadline."""
        if chain_id not in self._urls:
            raise Unavailable(f"AUTHSRV_RPC_URLS has no RPC for chain {chain_id}.")
        deadline = time.monotonic() + self._seconds
        rpc = Rpc(chain_id, self._urls[chain_id], deadline, self.throttles[chain_id])
        if (served := rpc.number("eth_chainId")) != chain_id:
            raise Unavailable(f"The RPC for chain {chain_id} serves chain {served}.")
        return rpc

    def check(self, chain_id: int) -> None:
        """Raise `Unavailable`, with a reason for the operator, unless the chain can be read."""
        self.connect(chain_id).head()


@dataclass(frozen=True)
class Rpc:
    chain_id: int
    url: str = field(repr=False)
    deadline: float
    throttle: Throttle

    def head(self) -> int:
        return self.number("eth_blockNumber")

    def number(self, method: str) -> int:
        [reply] = self._send(method, [[]])
        result = reply.get("result")
        if not (isinstance(result, str) and re.fullmatch(r"0x[0-9a-fA-F]{1,16}", result)):
            raise self._failure(f"gave no result for {method}")
        return int(result, 16)

    def call(self, calls: Sequence[EthCall]) -> list[CallResult]:
        """Return each call's result, in order. If the RPC refuses a batch, try smaller ones."""
        answers: list[CallResult] = []
        sizes = list(_BATCH_SIZES)
        while batch := calls[len(answers) : len(answers) + sizes[0]]:
            try:
                results = [*map(_result, self._send("eth_call", [*map(_params, batch)]))]
                if all(result is None for result in results):
                    raise self._failure("gave no result for eth_call")
                answers += results
            except Unavailable as error:
                sizes = [size for size in sizes if size < len(batch)]
                if not sizes or self.throttle.seconds_left():
                    log.warning("%s", error)
                    break
        return answers + [None] * (len(calls) - len(answers))

    def _send(self, method: str, params: Sequence[list[Any]]) -> list[dict[str, Any]]:
        """Call `method` once for each list of parameters, and return the replies in order."""
        batch = [
            {"jsonrpc": "2.0", "id": number, "method": method, "params": each}
            for number, each in enumerate(params, 1)
        ]
        body = self._post(batch if len(batch) > 1 else batch[0])
        try:
            parsed = json.loads(body)
            replies = {reply["id"]: reply for reply in (parsed if len(batch) > 1 else [parsed])}
            ordered = [replies[request["id"]] for request in batch]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._failure("did not answer in JSON-RPC") from None
        if any(map(_is_rate_limit, ordered)):
            self.throttle.note(failed=True)
        return ordered

    def _post(self, payload: Any) -> bytes:
        seconds = self.deadline - time.monotonic()
        if seconds <= 0:
            raise self._failure("took too long")
        try:
            reply = self.throttle.post_json(
                self.url, payload, seconds=seconds, max_bytes=_MAX_REPLY_BYTES
            )
        except FetchError as error:
            raise self._failure(f"did not answer ({error})") from None
        if reply.status != 200:
            raise self._failure(f"answered HTTP {reply.status}")
        return reply.body

    def _failure(self, what: str) -> Unavailable:
        return Unavailable(f"The RPC for chain {self.chain_id} {what}.")


def _params(call: EthCall) -> list[Any]:
    transaction = {"data": "0x" + call.data.hex(), "gas": hex(GAS)}
    if call.to:
        transaction["to"] = call.to
    return [transaction, "latest" if call.block is None else hex(call.block)]


def _is_rate_limit(reply: dict[str, Any]) -> bool:
    """Return whether a reply is a 429. Some RPCs put these inside a batch that has HTTP 200."""
    error = reply.get("error")
    return isinstance(error, dict) and error.get("code") == 429


def _result(reply: dict[str, Any]) -> CallResult:
    error = reply.get("error")
    if error is None:
        return _unhex(reply.get("result"))
    # Node implementations disagree on the code of a revert, and some put a word before its data.
    if isinstance(error, dict) and _EXECUTION_FAILED.search(str(error.get("message"))):
        return Reverted(_unhex(str(error.get("data")).removeprefix("Reverted ")) or b"")
    return None


def _unhex(value: object) -> bytes | None:
    if isinstance(value, str) and re.fullmatch(r"0x(?:[0-9a-fA-F]{2})*", value):
        return bytes.fromhex(value[2:])
    return None
