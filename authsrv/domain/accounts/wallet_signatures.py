"""Sign-In with Ethereum (EIP-4361): writing the message to sign, and verifying its signature.

`siwe` and the libraries under it are slow to import, so each function imports what it needs.
"""

import logging
import re
from datetime import datetime
from urllib.parse import urlsplit

from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.outbound.chain import Chains, EthCall, Reverted
from authsrv.core.outbound.resilience import Bulkhead
from authsrv.core.text import compact
from authsrv.domain.accounts.challenges import LIFETIME

log = logging.getLogger(__name__)

MAX_SIGNATURE_BYTES = 8192
_MAX_CHAIN_ID = 2**53 - 1  # the largest whole number that a wallet's JavaScript can hold
_IS_VALID_SIGNATURE = bytes.fromhex("1626ba7e")  # ERC-1271: the selector, and also its "yes"
_CHAIN_NAMES = {
    1: "Ethereum",
    10: "OP Mainnet",
    56: "BNB Smart Chain",
    100: "Gnosis",
    137: "Polygon",
    8453: "Base",
    42161: "Arbitrum One",
    84532: "Base Sepolia",
    11155111: "Sepolia",
}
_WRONG_SIGNATURE = "That signature does not match the wallet's address."


class UnlistedChain(RequestError):
    """The signature is not an ordinary key's, and its chain has no RPC to ask a contract on."""


def write_message(issuer: str, address: str, chain_id: int, statement: str, now: datetime) -> str:
    """Return the text to sign. `statement` must be one line of ASCII without double quotes."""
    digits = compact(address).lower().removeprefix("0x")
    if not re.fullmatch(r"[0-9a-f]{40}", digits):
        raise RequestError("Check the wallet address: it is 0x and 40 hexadecimal digits.")
    if not 1 <= chain_id <= _MAX_CHAIN_ID:
        raise RequestError(f"Check the chain id: it is a number from 1 to {_MAX_CHAIN_ID}.")

    import siwe  # type: ignore[import-untyped]
    from eth_utils.address import to_checksum_address

    message: str = siwe.SiweMessage(
        domain=urlsplit(issuer).netloc,
        address=to_checksum_address(digits),
        statement=statement,
        uri=issuer,
        version="1",
        chain_id=chain_id,
        nonce=siwe.generate_nonce(),
        issued_at=siwe.ISO8601Datetime.from_datetime(now),
        expiration_time=siwe.ISO8601Datetime.from_datetime(now + LIFETIME),
    ).prepare_message()
    return message


def verify(message: str, signature: str, chains: Chains, now: datetime, rpc_calls: Bulkhead) -> str:
    """Return the identity that signed `message`, which must be our stored copy of the text."""
    signed = _parse_signature(signature)

    import siwe

    parsed = siwe.SiweMessage.from_message(message, abnf=False)
    address, chain_id = parsed.address.lower(), parsed.chain_id
    try:
        # We wrote the domain, URI, chain and nonce, so there is nothing to compare them with.
        # Try an ordinary key first, because an EIP-7702 account has both a key and code.
        parsed.verify("0x" + signed.hex(), timestamp=now)
    except siwe.ExpiredMessage:
        raise RequestError("That request to sign has expired. Try again.") from None
    except siwe.InvalidSignature:
        with rpc_calls:  # only here, so that a hung RPC stops no ordinary key
            _ask_contract(message, signed, address, chain_id, chains)
        return f"wallet:{chain_id}:{address}"
    return f"wallet:{address}"


def _parse_signature(signature: str) -> bytes:
    try:
        signed = bytes.fromhex(compact(signature).lower().removeprefix("0x"))
    except ValueError:
        raise RequestError(
            "Check the signature: it is 0x and pairs of hexadecimal digits."
        ) from None
    if len(signed) > MAX_SIGNATURE_BYTES:
        raise RequestError(f"A signature can be at most {MAX_SIGNATURE_BYTES} bytes long.")
    return signed


def _ask_contract(message: str, signed: bytes, address: str, chain_id: int, chains: Chains) -> None:
    """Raise unless a smart wallet accepts the signature.

    siwe's own check would report a failing RPC as a wrong signature, and sets no limit on gas.
    """
    if chain_id not in chains.ids:
        raise UnlistedChain(f"{_WRONG_SIGNATURE} {_smart_wallet_advice(chains)}")
    call, yes = _validation(message, signed, address)
    try:
        [answer] = chains.connect(chain_id).call([call])
    except Unavailable as error:
        log.warning("%s", error)
        answer = None
    if answer is None:
        raise Unavailable(f"We could not reach {_name(chain_id)} to check your wallet. Try again.")
    if isinstance(answer, Reverted) or not answer.startswith(yes):
        raise RequestError(
            f"{_WRONG_SIGNATURE} Check the account chosen in your wallet and try again."
        )


def _validation(message: str, signed: bytes, address: str) -> tuple[EthCall, bytes]:
    """Return the call that checks a smart wallet's signature, and the prefix of a valid result."""
    from eth_abi.abi import encode
    from eth_account.messages import defunct_hash_message
    from siwe import is_eip6492_signature
    from siwe.siwe import EIP6492_VALIDATOR_BYTECODE  # type: ignore[import-untyped]

    digest = defunct_hash_message(text=message)
    if is_eip6492_signature(signed.hex()):
        # Only for wrapped signatures: given a bare one, the validator lets anyone be address zero.
        validator = bytes.fromhex(EIP6492_VALIDATOR_BYTECODE.removeprefix("0x"))
        arguments = encode(["address", "bytes32", "bytes"], [address, digest, signed])
        return EthCall(None, validator + arguments), b"\x01"
    arguments = encode(["bytes32", "bytes"], [digest, signed])
    # Expect all 32 bytes, or a contract that echoes its input would seem to accept.
    return EthCall(address, _IS_VALID_SIGNATURE + arguments), _IS_VALID_SIGNATURE.ljust(32, b"\0")


def _smart_wallet_advice(chains: Chains) -> str:
    if not chains.ids:
        return "Smart wallets cannot sign in here: use an ordinary wallet or another method."
    names = " or ".join(_name(chain_id) for chain_id in chains.ids)
    return f"If it is a smart wallet, switch it to {names} and try again."


def _name(chain_id: int) -> str:
    name = _CHAIN_NAMES.get(chain_id)
    return f"{name} (chain {chain_id})" if name else f"chain {chain_id}"
