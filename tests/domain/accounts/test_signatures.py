import subprocess
import sys
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from eth_abi import encode
from siwe import SiweMessage

from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.outbound.chain import GAS, Chains
from authsrv.core.outbound.resilience import Bulkhead
from authsrv.domain.accounts import wallet_signatures
from authsrv.domain.accounts.wallet_signatures import MAX_SIGNATURE_BYTES, write_message
from tests.support.chain import CHAIN_ID, ERC_6492_SUFFIX, Key, anvil, overriding, rpc_server
from tests.support.programs import free_port

NOW = datetime(2020, 5, 17, 12, 30, tzinfo=UTC)  # long past, so the real clock would refuse
EXPIRY = NOW + timedelta(minutes=10)
NO_CHAINS = Chains({})

verify = partial(wallet_signatures.verify, rpc_calls=Bulkhead())


@pytest.fixture(scope="module")
def chain():
    with anvil() as started:
        yield started


@pytest.fixture
def chains(chain):
    return Chains(chain.rpc_urls)


def message_for(address, chain_id=CHAIN_ID, issuer="https://auth.example.com"):
    return write_message(issuer, address, chain_id, "Sign in.", NOW)


def sign_in(wallet, chains, chain_id=CHAIN_ID):
    message = message_for(wallet.address, chain_id)
    return verify(message, wallet.sign(message), chains, NOW)


def refusal(function, *arguments):
    """The message of a final no, as opposed to an outage."""
    with pytest.raises(RequestError) as refused:
        function(*arguments)
    assert refused.value.status == 400
    return refused.value.message


@pytest.mark.parametrize("domain", ["auth.example.com", "127.0.0.1:8000", "[::1]:8000"])
def test_the_message_follows_eip_4361_and_binds_the_issuer_chain_and_expiry(domain):
    key = Key()
    message = message_for(key.address.lower(), 8453, f"https://{domain}")
    parsed = SiweMessage.from_message(message)
    assert (parsed.scheme, parsed.domain, parsed.uri) == (None, domain, f"https://{domain}")
    assert (parsed.address, parsed.chain_id) == (key.address, 8453)
    assert parsed.expiration_time == "2020-05-17T12:40:00.000Z"
    assert verify(message, key.sign(message), NO_CHAINS, NOW) == key.identity


@pytest.mark.parametrize(
    "paste",
    [str.lower, str.upper, str.swapcase, " {}\u200b\n".format, lambda a: f"{a[2:9]} {a[9:]}"],
)
def test_an_address_is_taken_as_people_paste_it(paste):
    address = Key().address
    assert message_for(paste(address)).splitlines()[1] == address


@pytest.mark.parametrize("address", ["", "ada.eth", "0x" + "a" * 39, "0x" + "g" * 40, "a" * 64])
def test_anything_else_is_not_an_address(address):
    assert "wallet address" in refusal(message_for, address)


@pytest.mark.parametrize("chain_id", [0, -1, 2**53])
def test_a_chain_id_out_of_range_is_refused(chain_id):
    assert "chain id" in refusal(message_for, Key().address, chain_id)


@pytest.mark.parametrize("chain_id", [1, 999_999, 2**53 - 1])
def test_an_ordinary_key_signs_in_on_any_chain_without_an_rpc(chain_id):
    key, asked = Key(), []
    with rpc_server(asked.append) as url:
        assert sign_in(key, Chains({1: url}), chain_id) == key.identity
    assert not asked


def test_the_last_byte_may_be_0_1_27_or_28():
    key, seen = Key(), set()
    while seen != {0, 1, 27, 28}:
        message = message_for(key.address)
        signature = key.sign(message)
        for last in (int(signature[-2:], 16), int(signature[-2:], 16) - 27):
            assert verify(message, f"{signature[:-2]}{last:02x}", NO_CHAINS, NOW) == key.identity
            seen.add(last)


def test_a_signature_is_taken_as_people_paste_it():
    key = Key()
    message = message_for(key.address)
    pasted = f" {key.sign(message)[2:].upper()}\n"
    assert verify(message, pasted, NO_CHAINS, NOW) == key.identity


def test_an_eip_7702_account_keeps_the_identity_of_its_key(chain, chains):
    key, delegate = Key(), chain.smart_wallet(deployed=True)
    chain.rpc("anvil_setCode", key.address, "0xef0100" + delegate.address[2:])
    assert sign_in(key, chains) == key.identity


def test_another_key_or_a_signature_of_an_earlier_message_is_refused(chains):
    key = Key()
    earlier, message = message_for(key.address), message_for(key.address)
    for signature in (Key().sign(message), key.sign(earlier)):
        assert "does not match" in refusal(verify, message, signature, chains, NOW)


@pytest.mark.parametrize("deployed", [True, False])
def test_a_smart_wallet_signs_in_with_its_owners_key_only(chain, chains, deployed):
    wallet = chain.smart_wallet(deployed=deployed)
    message = message_for(wallet.address)
    assert sign_in(wallet, chains) == f"wallet:{CHAIN_ID}:{wallet.address.lower()}"
    assert "does not match" in refusal(verify, message, wallet.sign(message, Key()), chains, NOW)
    assert (chain.rpc("eth_getCode", wallet.address, "latest") != "0x") == deployed


def test_a_wrapped_signature_outlives_the_wallets_deployment(chain, chains):
    wallet = chain.smart_wallet(deployed=False)
    message = message_for(wallet.address)
    signature = wallet.sign(message)
    wallet.deploy()
    assert verify(message, signature, chains, NOW) == wallet.identity


def test_a_wrapped_signature_proves_no_other_address(chain, chains):
    wallet = chain.smart_wallet(deployed=False)
    for other in (Key(), chain.smart_wallet(deployed=True)):
        message = message_for(other.address)
        assert "does not match" in refusal(verify, message, wallet.sign(message), chains, NOW)


def test_a_message_expires_for_every_kind_of_wallet(chain, chains):
    for wallet in (Key(), chain.smart_wallet(deployed=True)):
        message = message_for(wallet.address)
        assert "expired" in refusal(verify, message, wallet.sign(message), chains, EXPIRY)


@pytest.mark.parametrize("address", [0, 4], ids=["zero", "echoing precompile"])
def test_nobody_signs_in_as_an_address_without_key_or_code(chains, address):
    message = message_for(f"0x{address:040x}")
    blank = bytes(64) + b"\x1b"
    wrapped = encode(["address", "bytes", "bytes"], [bytes(20), b"", blank]) + ERC_6492_SUFFIX
    for signature in (b"", blank, wrapped, ERC_6492_SUFFIX):
        assert "does not match" in refusal(verify, message, "0x" + signature.hex(), chains, NOW)


def test_a_smart_wallet_on_another_chain_is_told_where_to_switch(chain):
    wallet = chain.smart_wallet(deployed=True)
    elsewhere = Chains({8453: chain.url, 777: chain.url})
    assert "switch it to chain 777 or Base (chain 8453)" in refusal(sign_in, wallet, elsewhere)
    assert "Smart wallets cannot sign in here" in refusal(sign_in, wallet, NO_CHAINS)


@pytest.mark.parametrize("deployed", [True, False])
def test_a_failing_rpc_says_to_try_again(chain, deployed):
    wallet = chain.smart_wallet(deployed=deployed)
    busy = {"error": {"code": -32005, "message": "rate limit exceeded"}}
    with rpc_server(overriding(chain, lambda r: r["method"] == "eth_call" and busy)) as url:
        for failing in (url, f"http://127.0.0.1:{free_port()}"):
            with pytest.raises(Unavailable, match="Try again"):
                sign_in(wallet, Chains({CHAIN_ID: failing}))


def test_an_rpc_for_the_wrong_chain_proves_nothing(chain):
    with pytest.raises(Unavailable):
        sign_in(chain.smart_wallet(deployed=True), Chains({1: chain.url}), 1)


def test_a_wallet_gets_a_limited_amount_of_gas(chain, chains):
    cheap, costly = (chain.deploy("CostlyWallet", ["uint256"], [gas]) for gas in (GAS // 2, GAS))
    assert verify(message_for(cheap), "0x", chains, NOW) == f"wallet:{CHAIN_ID}:{cheap}"
    assert "does not match" in refusal(verify, message_for(costly), "0x", chains, NOW)


def test_a_signature_has_a_limited_size(chain, chains):
    wallet = chain.deploy("CostlyWallet", ["uint256"], [0])
    message, longest = message_for(wallet), "0x" + "ab" * MAX_SIGNATURE_BYTES
    assert verify(message, longest, chains, NOW) == f"wallet:{CHAIN_ID}:{wallet}"
    assert "at most 8192 bytes" in refusal(verify, message, longest + "ab", chains, NOW)


@pytest.mark.parametrize("signature", ["0x123", "0xzz", "é", "\0\0", "\ud800"], ids=ascii)
def test_a_malformed_signature_is_refused(signature):
    message = message_for(Key().address)
    assert "hexadecimal" in refusal(verify, message, signature, NO_CHAINS, NOW)


def test_the_ethereum_libraries_load_on_first_use():
    modules = "authsrv.domain.accounts.wallet_signatures, authsrv.domain.ownership.erc721"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [name for name in loaded if name.startswith(("siwe", "web3", "eth_"))]
