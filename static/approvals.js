// Keeps a request's page, or the list of requests, up to date. Both work without this.
//
// The page is fetched again, and each part with a `data-version` is replaced if that has changed.
// Other parts stay, so an open fold is not disturbed. A row is never removed and a new one goes
// last, so that a button does not move from under a finger.

const list = document.querySelector("[data-requests]");
const SETTLING_MS = 600; // after a change, a click may have been aimed at what was there before
let source = document.querySelector("[data-updates]").dataset;
let timer;
let latest = 0; // counts fetches, so that a slow reply cannot undo a newer one
let changedAt = -Infinity;

function copyChanges(fresh) {
  for (const part of fresh.querySelectorAll("[data-version]")) {
    const old = document.getElementById(part.id);
    if (!old) {
      list.append(part);
    } else if (old.querySelector("[aria-busy]")) {
      continue; // its passkey prompt is open, and a form that has left the page cannot be sent
    } else if (old.dataset.version !== part.dataset.version) {
      const hadFocus = old.contains(document.activeElement);
      old.replaceWith(part);
      changedAt = performance.now();
      if (hadFocus) part.querySelector("a")?.focus({ preventScroll: true });
    } else {
      const times = part.querySelectorAll("time");
      old.querySelectorAll("time").forEach((time, index) => {
        const text = times[index]?.textContent;
        if (text && text !== time.textContent) time.textContent = text;
      });
    }
  }
  document.title = fresh.title;
  source = fresh.querySelector("[data-updates]")?.dataset;
}

// One change is soon followed by the next: approved, started, done.
function pause() {
  return performance.now() - Math.max(changedAt, 0) < 5000 ? 500 : 2000;
}

async function update() {
  clearTimeout(timer);
  if (!source || document.hidden) return;
  const url = new URL(source.updates, location);
  url.searchParams.set("live", "");
  for (const row of [...(list?.children ?? [])].slice(-100)) url.searchParams.append("keep", row.id);
  const mine = ++latest;
  const response = await fetch(url, { signal: AbortSignal.timeout(10000) }).catch(() => null);
  const html = await response?.text().catch(() => null);
  if (mine !== latest) return;
  if (response?.redirected || response?.status === 404) return location.assign(source.updates);
  if (response?.ok && html) copyChanges(new DOMParser().parseFromString(html, "text/html"));
  if (source) timer = setTimeout(update, response?.ok ? pause() : 5000);
}

list?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const body = new FormData(form, event.submitter);
  const response = await fetch(form.action, { method: "POST", body }).catch(() => null);
  if (response?.ok && new URL(response.url).pathname === location.pathname) return update();
  // The owner must sign in or confirm, or else the request's own page says how things stand.
  location.assign(response?.redirected ? response.url : form.action);
});

document.addEventListener(
  "click",
  (event) => {
    if (performance.now() - changedAt < SETTLING_MS && event.target.closest("[value=allow]")) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);
document.addEventListener("visibilitychange", update);
timer = setTimeout(update, pause());
