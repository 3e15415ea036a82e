"""A browser wallet for Playwright pages, whose signatures are made with a real key."""

import json
import uuid
from dataclasses import dataclass, field

ICON = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg'/%3E"

_SCRIPT = """
({ binding, info, legacy }) => {
  const provider = {
    async request(request) {
      const { result, error } = await window[binding](request);
      if (error) throw Object.assign(new Error(error.message), error);
      return result;
    },
  };
  if (legacy) {
    window.ethereum = provider;
    return;
  }
  const announce = () =>
    dispatchEvent(new CustomEvent("eip6963:announceProvider", { detail: { info, provider } }));
  addEventListener("eip6963:requestProvider", announce);
  announce();
}
"""


@dataclass
class BrowserWallet:
    """Change a field at any time, as a person would in the wallet's own window."""

    signer: object  # a Key or a SmartWallet
    chain_id: int = 1
    rejects: str | None = None  # the method that the person says no to, such as "personal_sign"
    knows: tuple[int, ...] = ()  # the chains that it can switch to
    asked_to_switch: list[int] = field(default_factory=list)
    signed: list[str] = field(default_factory=list)

    def answer(self, request):
        address = self.signer.address.lower()
        match request:
            case {"method": self.rejects}:
                return {"error": {"code": 4001, "message": "User rejected the request."}}
            case {"method": "eth_requestAccounts"}:
                return {"result": [address]}
            case {"method": "eth_chainId"}:
                return {"result": hex(self.chain_id)}
            case {"method": "wallet_switchEthereumChain", "params": [{"chainId": wanted}]}:
                self.asked_to_switch.append(int(wanted, 16))
                if int(wanted, 16) not in self.knows:
                    return {"error": {"code": 4902, "message": "Unrecognized chain."}}
                self.chain_id = int(wanted, 16)
                return {"result": None}
            case {"method": "personal_sign", "params": [data, by]} if by.lower() == address:
                self.signed.append(bytes.fromhex(data.removeprefix("0x")).decode())
                return {"result": self.signer.sign(self.signed[-1])}
        return {"error": {"code": 4200, "message": "Unsupported request."}}


def install_wallet(page, signer, *, name="Test Wallet", icon=ICON, legacy=False, **state):
    """Add a wallet to each document that `page` (or a browser context) loads from now on.

    It announces itself by EIP-6963 or, if `legacy`, only sets `window.ethereum`.
    """
    wallet = BrowserWallet(signer, **state)
    key = uuid.uuid4()
    info = {"uuid": str(key), "name": name, "icon": icon, "rdns": "com.example.wallet"}
    options = {"binding": f"wallet_{key.hex}", "info": info, "legacy": legacy}
    page.expose_function(options["binding"], lambda request: wallet.answer(request))
    page.add_init_script(f"({_SCRIPT})({json.dumps(options)})")
    return wallet
