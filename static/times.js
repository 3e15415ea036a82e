// Pages give times in UTC, and say so. This shows them in the reader's own zone instead.

for (const time of document.querySelectorAll("time[data-local]")) {
  const [moment, shown] = [new Date(time.dateTime), time.dataset.local];
  const clock = { hour: "numeric", minute: "2-digit" };
  const formats = { day: {}, minute: clock, second: { ...clock, second: "2-digit" } };
  const year = moment.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  // The pages are in English, so use the reader's own kind of English if they have one.
  const locale = navigator.languages.find((tag) => /^en(-[A-Z]{2})?$/.test(tag)) ?? "en-GB";
  const date = { day: "numeric", month: "short", year };
  time.textContent = moment.toLocaleString(locale, { ...date, ...formats[shown] });
  time.title = moment.toLocaleString(locale, { dateStyle: "full", timeStyle: "long" });
}
