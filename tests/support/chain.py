"""A real chain (anvil) on loopback, our contracts on it, and the wallets that sign against it."""

import functools
import json
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import requests
from eth_abi import encode
from eth_account import Account
from eth_account.messages import encode_defunct
from eth_utils import keccak, to_checksum_address

from tests.support.programs import NODE_MODULES, free_port, require, require_node, running

CHAIN_ID = 31337
ERC_6492_SUFFIX = bytes.fromhex("6492" * 16)
_COMPILE = "fs.writeFileSync(process.argv[1], require('solc').compile(fs.readFileSync(0, 'utf8')))"


@functools.cache
def _bytecodes():
    sources = (Path(__file__).parent / "contracts").glob("*.sol")
    job = {
        "language": "Solidity",
        "sources": {path.name: {"content": path.read_text()} for path in sources},
        "settings": {
            "evmVersion": "cancun",
            "outputSelection": {"*": {"*": ["evm.bytecode.object"]}},
        },
    }
    with tempfile.NamedTemporaryFile() as written:
        command = [require_node(), "-e", _COMPILE, written.name]
        subprocess.run(command, input=json.dumps(job).encode(), cwd=NODE_MODULES, check=True)
        output = json.load(written)
    assert "contracts" in output, output["errors"]
    return {
        name: bytes.fromhex(contract["evm"]["bytecode"]["object"])
        for contracts in output["contracts"].values()
        for name, contract in contracts.items()
    }


def calldata(function, *arguments):
    """`calldata("burn(uint256)", 7)`. Errors are encoded the same way."""
    types = function.partition("(")[2].removesuffix(")")
    return keccak(text=function)[:4] + encode(types.split(",") if types else [], arguments)


class Key:
    """An ordinary wallet. It needs no chain."""

    def __init__(self):
        self.account = Account.create()
        self.address = self.account.address
        self.identity = f"wallet:{self.address.lower()}"

    def sign(self, message):
        return self.account.sign_message(encode_defunct(text=message)).signature.to_0x_hex()


@dataclass
class SmartWallet:
    """Signs by ERC-6492 until it is deployed, and by plain ERC-1271 from then on."""

    chain: "Anvil"
    factory: str
    owner: Key = field(default_factory=Key)
    deployed: bool = False

    def __post_init__(self):
        self._deployment = calldata("deploy(address)", self.owner.address)
        call = {"to": self.factory, "data": "0x" + self._deployment.hex()}
        self.address = to_checksum_address(self.chain.rpc("eth_call", call, "latest")[-40:])
        self.identity = f"wallet:{self.chain.id}:{self.address.lower()}"

    def deploy(self):
        self.chain.send(self.factory, self._deployment)
        self.deployed = True

    def sign(self, message, key=None):
        signature = (key or self.owner).sign(message)
        if self.deployed:
            return signature
        parts = [self.factory, self._deployment, bytes.fromhex(signature[2:])]
        return "0x" + (encode(["address", "bytes", "bytes"], parts) + ERC_6492_SUFFIX).hex()


class Erc721:
    """Each change takes one block."""

    def __init__(self, chain):
        self.chain = chain
        self.address = chain.deploy("Agents")
        self.name = f"eip155:{chain.id}:{self.address}"

    def agent_id(self, token):
        return f"{self.name}:{token}"

    def mint(self, to, token):
        self.chain.send(self.address, calldata("mint(address,uint256)", to, token))

    def transfer(self, to, token):
        self.chain.send(self.address, calldata("transfer(address,uint256)", to, token))

    def burn(self, token):
        self.chain.send(self.address, calldata("burn(uint256)", token))


class Anvil:
    def __init__(self, url, chain_id):
        self.url = url
        self.id = chain_id
        self.rpc_urls = {chain_id: url}
        self._http = requests.Session()
        self._http.trust_env = False
        self._sender = self.rpc("eth_accounts")[0]

    def relay(self, payload):
        return self._http.post(self.url, json=payload, timeout=30).json()

    def rpc(self, method, *params):
        reply = self.relay({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        assert "error" not in reply, reply
        return reply["result"]

    def send(self, to, data):
        transaction = {"from": self._sender, "to": to, "data": "0x" + data.hex()}
        receipt = self.rpc("eth_sendTransactionSync", transaction)
        assert receipt["status"] == "0x1", receipt
        return receipt

    def deploy(self, contract, types=(), arguments=()):
        return self.send(None, _bytecodes()[contract] + encode(types, arguments))["contractAddress"]

    def mine(self, blocks=1):
        self.rpc("anvil_mine", hex(blocks))

    def erc721(self):
        return Erc721(self)

    def smart_wallet(self, *, deployed):
        wallet = SmartWallet(self, self.deploy("WalletFactory"))
        if deployed:
            wallet.deploy()
        return wallet


@contextmanager
def anvil(chain_id=CHAIN_ID):
    """A new chain. Tests can share one, since each deploys its own contracts."""
    require_node()
    port = free_port()
    command = [require("anvil"), "--host", "127.0.0.1", "--port", port, "--chain-id", chain_id]
    with tempfile.NamedTemporaryFile() as log, running(command, port=port, log=log.name):
        yield Anvil(f"http://127.0.0.1:{port}", chain_id)


@contextmanager
def rpc_server(answer):
    """The URL of an RPC that replies `answer(payload)`: JSON, or (status, JSON[, headers])."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, body, *headers = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def overriding(chain, reply_to):
    """An `answer` that relays to `chain`, but for requests where `reply_to` gives other fields."""

    def answer(payload):
        if isinstance(payload, list):
            return [answer(request) for request in payload]
        fields = reply_to(payload)
        return {"jsonrpc": "2.0", "id": payload["id"], **fields} if fields else chain.relay(payload)

    return answer
