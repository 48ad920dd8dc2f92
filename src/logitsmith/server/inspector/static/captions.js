// What the page says of a run and of its choices.

import { counted, label, printable } from "./dom.js";
import { tokenText } from "./run.js";

const SCORES = { beam: "beam score", smc: "log p", mh: "log p" };

export const runName = (run) => `Run ${run.number}`;

export const choiceName = (run, index) => runName(run) + (run.choices.length > 1 ? `, choice ${index + 1}` : "");

export function originOf({ origin }) {
  return origin && `branch of run ${origin.number} at token ${origin.position + 1}`;
}

export function scoreOf(run, { score }) {
  if (score == null) return "";
  const search = JSON.parse(run.request.search);
  return `${SCORES[search.method] ?? `mean ${search.score ?? "logprob"}`} ${score.toFixed(3)}`;
}

/** The length of a choice, and why it ended. */
export function progressOf(run, choice, isRunning) {
  const length = choice.tokens.length ? counted(choice.tokens.length, "token") : "No tokens";
  if (choice.ending) return `${length} · ${whyEnded(run, choice)}`;
  if (!isRunning) return `${length} · unfinished: its page was left, or it is running in another tab`;
  if (choice.tokens.length) return `${length} so far`;
  return run.request.search && choice.score == null ? "Searching…" : "Waiting for the first token…";
}

/** The API's `stop_reason` is a stop string, a stop token's id, a processor's own words, or null for an EOS. */
function whyEnded(run, { tokens, ending: { finish, reason } }) {
  const last = tokens.at(-1);
  if (finish === "abort") return "stopped by you";
  if (finish === "error") return `failed: ${printable(reason)}`;
  if (finish === "length") {
    return String(tokens.length) === run.request.max_tokens ? "reached max_tokens" : "reached the longest output allowed";
  }
  if (reason === null) return `the model ended it${last ? ` with ${label(tokenText(last))}` : ""}`;
  if (typeof reason === "number") return `reached the stop token ${reason}`;
  const quoted = printable(JSON.stringify(reason));
  const isStopString = JSON.parse(run.request.stop ?? "[]").includes(reason);
  return isStopString || !last?.stopped_by ? `reached the stop string ${quoted}` : `${last.stopped_by} stopped it: ${quoted}`;
}
