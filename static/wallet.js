// Draws a button for each installed wallet, and has the chosen one sign the server's message.
"use strict";

for (const root of document.querySelectorAll("[data-wallet]")) {
  const buttons = root.querySelector("[data-wallet-buttons]");
  const status = root.querySelector("[data-wallet-status]");
  const announced = new Map();
  let latestAttempt = 0;

  // An error whose message was written for the person.
  class Refusal extends Error {}

  const say = (text) => {
    status.textContent = text;
  };

  const post = async (url, body) => {
    const response = await fetch(url, {
      method: "POST",
      headers: {
        Accept: "application/json",
        "Content-Type": "application/json",
        "X-CSRFToken": root.dataset.csrf,
      },
      body: JSON.stringify(body),
    }).catch(() => {
      throw new Refusal("We could not reach the server. Check your connection and try again.");
    });
    const reply = await response.json().catch(() => null);
    if (response.ok && reply) return reply;
    throw new Refusal(
      reply?.error_description ?? "Something went wrong. Reload the page and try again.",
    );
  };

  const toHex = (text) =>
    "0x" +
    Array.from(new TextEncoder().encode(text), (b) => b.toString(16).padStart(2, "0")).join("");

  const explain = (error, name) => {
    if (error instanceof Refusal) return error.message;
    if (error?.code === 4001) {
      // EIP-1193: the person said no.
      return `You cancelled in ${name}. Try again, or choose another method.`;
    }
    if (error?.code === -32002) return `A request is waiting in ${name}. Open it to continue.`;
    return `We got no signature from ${name}. Check that it is unlocked and try again.`;
  };

  // EIP-3326. Returns whether the wallet is now on one of the chains.
  const switchChain = async (provider, chainIds) => {
    for (const id of chainIds) {
      try {
        const params = [{ chainId: `0x${id.toString(16)}` }];
        await provider.request({ method: "wallet_switchEthereumChain", params });
        return true;
      } catch (error) {
        if (error?.code === 4001) break;
      }
    }
    return false;
  };

  // The wallet signed for another browser, where the person now types this code.
  const showCode = (code) => {
    const panel = document.querySelector("[data-with-code]");
    panel.querySelector("[data-code]").textContent = `${code.slice(0, 4)} ${code.slice(4)}`;
    document.querySelector("[data-before-code]").hidden = true;
    panel.hidden = false;
    panel.focus();
  };

  // Buttons stay enabled: a wallet whose window was closed may never answer.
  const prove = async ({ name, provider }) => {
    const attempt = ++latestAttempt;
    const report = (text) => attempt === latestAttempt && say(text);
    try {
      report(`Choose an account in ${name}.`);
      const [address] = await provider.request({ method: "eth_requestAccounts" });
      if (!address) throw new Refusal(`Choose an account in ${name} and try again.`);

      const sign = async () => {
        const chainId = Number(await provider.request({ method: "eth_chainId" }));
        if (attempt !== latestAttempt) throw new Refusal("A later attempt has taken over.");
        const challenge = await post(root.dataset.challengeUrl, { address, chain_id: chainId });
        report(`Sign the message in ${name}. It costs nothing and moves no funds.`);
        const signature = await provider.request({
          method: "personal_sign",
          params: [toHex(challenge.message), address],
        });
        report("Checking your signature…");
        return { challenge_id: challenge.challenge_id, signature };
      };

      // Only its signature shows that a wallet is a smart one, for which the chain matters.
      let signed = await sign();
      let reply = await post(root.dataset.verifyUrl, { ...signed, can_switch: true });
      if (reply.switch_to) {
        report(`Switch networks in ${name}, then sign once more.`);
        if (await switchChain(provider, reply.switch_to)) signed = await sign();
        reply = await post(root.dataset.verifyUrl, signed);
      }
      if (reply.code) showCode(reply.code);
      else location.assign(reply.redirect);
    } catch (error) {
      report(explain(error, name));
    }
  };

  const drawButton = (wallet) => {
    const button = document.createElement("button");
    button.type = "button";
    button.className = "button";
    if (/^data:image\//.test(wallet.icon)) {
      button.append(Object.assign(new Image(20, 20), { src: wallet.icon, alt: "" }));
    }
    button.append(`Continue with ${wallet.name}`);
    button.addEventListener("click", () => prove(wallet));
    return button;
  };

  const draw = () => {
    const wallets = [...announced.values()];
    if (!wallets.length && window.ethereum) {
      wallets.push({ name: "your wallet", provider: window.ethereum });
    }
    buttons.replaceChildren(...wallets.map(drawButton));
    document.querySelector("[data-without-wallet]")?.toggleAttribute("hidden", wallets.length > 0);
  };

  // EIP-6963: a wallet announces itself when asked, and again whenever it loads.
  window.addEventListener("eip6963:announceProvider", ({ detail: { info, provider } }) => {
    if (announced.has(info.uuid)) return;
    announced.set(info.uuid, { name: info.name, icon: info.icon?.trim(), provider });
    draw();
  });
  // Some wallets' own browsers set window.ethereum only after the page has loaded.
  window.addEventListener("ethereum#initialized", draw, { once: true });
  window.dispatchEvent(new Event("eip6963:requestProvider"));
  draw();
}
