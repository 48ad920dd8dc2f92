// What the page tells the user: its status, and errors, each beside what caused it.

import { byId, printable } from "./dom.js";

// Several faults come as "top_p: ...; seed: ...".
const NEXT_FAULT = /; (?=[a-z_][\w.]*(?:\[[^\]]*\][\w.]*)*: )/;

export function say(text) {
  byId("status").textContent = text;
}

/** An error that belongs to no field. */
export function showBanner(text) {
  Object.assign(byId("error"), { textContent: printable(text), hidden: false });
  byId("error").scrollIntoView({ block: "nearest" });
}

/** Hides the banner and the text to copy, which any edit or action makes stale. */
export function hideNotices() {
  byId("error").hidden = byId("copied").hidden = true;
}

export function clearMessages(settings) {
  hideNotices();
  settings?.clearErrors();
  say("");
}

/** Shows each fault at its field, and puts the cursor in the first of those. */
export function showError({ message, field, index, param }, settings) {
  const faults = field ? [{ field, message }] : faultsIn(message, param, settings);
  const [placed, others] = [faults.filter((fault) => fault.field), faults.filter((fault) => !fault.field)];
  if (others.length) showBanner(others.map((fault) => fault.message).join("; "));
  for (const fault of placed.toReversed()) {
    fault.field.showError(fault.message);
    settings.reveal(fault.field, index);
  }
}

function faultsIn(text, param, settings) {
  if (!param) return [{ message: text }];
  return text.split(NEXT_FAULT).map((message, at) => {
    const field = settings.fieldAt(message.split(": ")[0]);
    return { message, field: field ?? (at === 0 ? settings.fieldAt(param) : undefined) };
  });
}
