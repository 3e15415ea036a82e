// A button with `data-passkey` asks for a passkey first, then sends its form with the answer.
"use strict";

(() => {
  const byAddress = /^[\d.]+$|:/.test(location.hostname); // browsers refuse passkeys there
  const supported = !byAddress && Boolean(window.PublicKeyCredential?.parseRequestOptionsFromJSON);
  const AUTOFILL_RENEWAL = 8 * 60 * 1000; // a challenge lasts ten minutes
  let pending; // a browser allows one request at a time

  // An error whose message was written for the person.
  class Refusal extends Error {}

  async function fetchOptions(button) {
    const response = await fetch(button.dataset.passkey, {
      method: "POST",
      headers: {
        "Content-Type": "application/json",
        "X-CSRFToken": button.form.elements.csrf_token.value,
      },
      body: "{}",
    }).catch(() => {
      throw new Refusal("We could not reach the server. Check your connection and try again.");
    });
    const reply = await response.json().catch(() => null);
    if (response.ok && reply) return reply;
    throw new Refusal(reply?.error_description ?? "This page is out of date. Reload it.");
  }

  async function answer(button, mediation) {
    pending?.abort();
    const { signal } = (pending = new AbortController());
    const options = await fetchOptions(button);
    const credential = await (options.user
      ? navigator.credentials.create({
          publicKey: PublicKeyCredential.parseCreationOptionsFromJSON(options),
          signal,
        })
      : navigator.credentials.get({
          publicKey: PublicKeyCredential.parseRequestOptionsFromJSON(options),
          mediation,
          signal,
        }));
    const field = document.createElement("input");
    const name = options.user ? "new_passkey" : "passkey";
    Object.assign(field, { type: "hidden", name, value: JSON.stringify(credential) });
    button.form.append(field);
    button.form.requestSubmit(button);
    field.remove(); // an answer works once
  }

  function explain(error) {
    if (error instanceof Refusal) return error.message;
    if (error.name === "InvalidStateError") return "This device already has one of your passkeys.";
    return "No passkey was used, and nothing has changed. You can try again.";
  }

  function say(form, text) {
    if (form.nextElementSibling?.matches("[data-passkey-status]")) form.nextElementSibling.remove();
    if (!text) return;
    const line = document.createElement("p");
    Object.assign(line, { className: "notice warn", role: "alert", textContent: text });
    line.dataset.passkeyStatus = "";
    form.after(line);
  }

  // Offer passkeys among the email field's suggestions. Failing here is no news to anyone.
  async function offerAutofill() {
    const button = document.querySelector("[data-passkey-autofill]");
    if (!button || button.ariaBusy || !document.querySelector("[autocomplete~=webauthn]")) return;
    if (await PublicKeyCredential.isConditionalMediationAvailable?.()) {
      await answer(button, "conditional").catch(() => {});
    }
  }

  document.addEventListener("click", async (event) => {
    const button = event.target.closest("[data-passkey]");
    if (!button) return;
    event.preventDefault();
    if (button.ariaBusy || !button.form.reportValidity()) return;
    if (!supported) return say(button.form, "This browser cannot use passkeys. Try a newer one.");
    say(button.form, "");
    button.ariaBusy = "true";
    const error = await answer(button).catch((error) => error);
    button.ariaBusy = null;
    if (error) {
      say(button.form, explain(error));
      offerAutofill();
    }
  });

  if (supported) {
    for (const part of document.querySelectorAll("[data-if-passkeys]")) part.hidden = false;
    offerAutofill();
    setInterval(offerAutofill, AUTOFILL_RENEWAL);
  }
})();
