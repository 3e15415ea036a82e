"""An ERC-721 contract as a source of ownership. Each agent is a token, owned by its holder."""

import logging
import re
from collections.abc import Container, Mapping, Sequence

from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.outbound.chain import CallResult, Chains, EthCall, Reverted, Rpc
from authsrv.core.text import compact
from authsrv.domain.accounts.users import wallet_identities
from authsrv.domain.agents.agents import NO_REPLY, AgentListing, Owners, is_registry_id

log = logging.getLogger(__name__)

DEPTH = 5  # a change of owner is final once this many blocks lie on top of it

_OWNER_OF = bytes.fromhex("6352211e")
_ERROR_STRING = bytes.fromhex("08c379a0")
# ERC-721 says that `ownerOf` throws for a token that does not exist, but not what it throws.
_NO_TOKEN_ERRORS = {
    bytes.fromhex("7e273289"),  # ERC721NonexistentToken(uint256): OpenZeppelin 5
    bytes.fromhex("ceea21b6"),  # TokenDoesNotExist(): Solady
    bytes.fromhex("df2d9b42"),  # OwnerQueryForNonexistentToken(): ERC721A
}
_NO_TOKEN_REASONS = re.compile(
    rb"invalid token id"  # OpenZeppelin 4.7 to 4.9, snekmate
    rb"|nonexistent token"  # earlier OpenZeppelin
    rb"|not_minted",  # Solmate
    re.I,
)

_Holders = frozenset[str] | None  # empty when there is no such token, None when unknown


class Erc721Registry:
    batch_size = 50

    def __init__(self, name: str, chains: Chains) -> None:
        """Take the registry's name as `eip155:<chain id>:<contract>`, in lower case."""
        _, chain_id, self.contract = name.split(":")
        self.name = name
        self.chain_id = int(chain_id)
        self._chains = chains
        self.throttle = chains.throttles[self.chain_id]

    def listing(self, typed: str) -> AgentListing:
        """Parse `7`, `#7` or a full id into an agent's id and name. The agent need not exist."""
        text = compact(typed).lower()
        if is_registry_id(text) and not text.startswith(f"{self.name}:"):
            raise RequestError(f"That is not the id of an agent in this registry, {self.name}.")
        token = _token(re.sub(r"^(agent)?#?", "", text.removeprefix(f"{self.name}:")))
        if token is None or re.search(r"\d\s+\d", typed):  # "7 8" is not agent 78
            raise RequestError(
                "Enter one agent's number in the registry, in digits only, such as 7."
            )
        number = str(token)
        short = number if len(number) <= 20 else f"{number[:8]}…{number[-8:]}"
        return AgentListing(f"{self.name}:{number}", f"Agent #{short}")

    def owners(self, ids: Sequence[str], expected: Container[str] = ()) -> Mapping[str, Owners]:
        tokens = {}
        for agent_id in ids:
            name, _, number = agent_id.rpartition(":")
            if name == self.name and (token := _token(number)) is not None:
                tokens[agent_id] = token
        if not tokens:
            return {}
        try:
            rpc = self._chains.connect(self.chain_id)
            head = rpc.head()
        except Unavailable as error:
            log.warning("%s", error)
            return NO_REPLY

        deep = max(head - DEPTH, 0)
        seen = self._fetch_holders(rpc, tokens, [None, deep])
        # Where a token moved or is missing, someone may have held it only in the blocks between.
        moved = {key: tokens[key] for key, (now, then) in seen.items() if now != then or not now}
        for agent_id, between in self._fetch_holders(rpc, moved, range(deep + 1, head + 1)).items():
            seen[agent_id] += between
        return {
            agent_id: Owners(now, frozenset().union(*filter(None, before)) - now, head, deep)
            for agent_id, (now, *before) in seen.items()
            if now is not None and None not in before
        } or NO_REPLY

    def _fetch_holders(
        self, rpc: Rpc, tokens: Mapping[str, int], blocks: Sequence[int | None]
    ) -> dict[str, list[_Holders]]:
        """Ask the chain who held each token at each of the blocks."""
        calls = [
            EthCall(self.contract, _OWNER_OF + token.to_bytes(32), block)
            for token in tokens.values()
            for block in blocks
        ]
        answers = iter(rpc.call(calls))
        return {key: [self._read(next(answers), block) for block in blocks] for key in tokens}

    def _read(self, answer: CallResult, block: int | None) -> _Holders:
        if isinstance(answer, Reverted):
            absent = answer.data.startswith(_ERROR_STRING) and _NO_TOKEN_REASONS.search(answer.data)
            return frozenset() if absent or answer.data[:4] in _NO_TOKEN_ERRORS else None
        if answer == b"" and block is not None:
            return frozenset()  # not deployed yet; at the head, no code means a wrong setting
        if answer and len(answer) == 32 and 0 < int.from_bytes(answer) < 2**160:
            return wallet_identities("0x" + answer[12:].hex(), self.chain_id)
        return None


def _token(digits: str) -> int | None:
    if re.fullmatch(r"[0-9]{1,78}", digits) and int(digits) < 2**256:
        return int(digits)
    return None
