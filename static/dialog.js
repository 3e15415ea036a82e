// A form marked `data-dialog` leads to a page that asks a question. This asks it in a dialog, and
// falls back to the page if anything is unexpected, such as a sign-in that has expired.

const DOUBLE_CLICK_MS = 700;
let isAsking = false;

async function fetchQuestion(url) {
  const reply = await fetch(url, { redirect: "manual" });
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  return page.querySelector("[data-question]");
}

function show(question) {
  const dialog = document.createElement("dialog");
  dialog.setAttribute("aria-labelledby", "question");
  dialog.append(question);
  dialog.addEventListener("close", () => {
    dialog.remove();
    isAsking = false;
  });
  const cancel = question.querySelector("[data-cancel]");
  cancel.addEventListener("click", (event) => {
    event.preventDefault();
    dialog.close();
  });
  // The second half of a double click must not answer a question that nobody has read.
  const confirm = question.querySelector("button");
  confirm.disabled = true;
  setTimeout(() => (confirm.disabled = false), DOUBLE_CLICK_MS);
  document.body.append(dialog);
  dialog.showModal();
  cancel.focus();
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches("[data-dialog]")) return;
  event.preventDefault();
  if (isAsking) return;
  isAsking = true;
  const url = `${form.action}?${new URLSearchParams(new FormData(form))}`;
  const question = await fetchQuestion(url).catch(() => null);
  if (question) return show(question);
  isAsking = false;
  location.assign(url);
});

addEventListener("pagehide", () => document.querySelector("dialog")?.close());
