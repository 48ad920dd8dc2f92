// Wires the page together: connect, generate, stop, copy.

import { curl, generate, loadSchema, useKey } from "./client.js";
import { byId, counted, printable } from "./dom.js";
import { Output } from "./output.js";
import { buildSettings, controlNamed, reveal } from "./settings.js";

const ENDINGS = { stop: "finished", length: "reached the length limit" };

const output = new Output();
let server; // the model's name and the schemas
let readSettings;
let running; // the AbortController of the run in progress

async function connect() {
  const schema = await loadSchema();
  if (!server) {
    readSettings = buildSettings(schema);
    Object.assign(byId("chat"), { checked: schema.chat, disabled: !schema.chat });
    for (const id of ["request", "sidebar", "welcome"]) byId(id).hidden = false;
  }
  server = schema;
  byId("model").textContent = server.model;
  byId("unlock").hidden = true;
  byId("prompt").focus();
}

function readRequest() {
  const [system, prompt] = [byId("system").value, byId("prompt").value];
  const messages = [...(system ? [{ role: "system", content: system }] : []), { role: "user", content: prompt }];
  const text = byId("chat").checked ? ["messages", JSON.stringify(messages)] : ["prompt", JSON.stringify(prompt)];
  // The completions route would take a missing max_tokens as 16.
  return [text, ...readSettings().map(([name, source]) => [name, name === "max_tokens" ? (source ?? "null") : source])];
}

async function run() {
  const request = readRequest();
  running?.abort();
  const own = (running = new AbortController());
  byId("stop").disabled = false;
  byId("status").ariaBusy = "true"; // a screen reader is spared the running count
  say("Reading the prompt…");
  try {
    await showReply(generate(request, own.signal), Number(Object.fromEntries(request).n ?? 1), own.signal);
  } catch (error) {
    if (!own.signal.aborted) throw error;
  } finally {
    if (running === own) finish();
  }
}

async function showReply(pieces, choices, signal) {
  let count;
  const endings = new Set();
  for await (const { index, tokens, finish_reason, stop_reason } of pieces) {
    signal.throwIfAborted();
    if (count === undefined) output.start(choices); // only now, so that a refusal leaves the last output in place
    for (const token of tokens) output.add(index, token);
    count = (count ?? 0) + tokens.length;
    if (finish_reason) endings.add(ending(finish_reason, stop_reason));
    say([counted(count, "token"), ...endings].join(" · "));
  }
}

/** The reason is a stop string, a stop token's id or a processor's own words. */
function ending(finish, reason) {
  if (reason === null) return ENDINGS[finish] ?? finish;
  return typeof reason === "number" ? `stopped at token ${reason}` : `stopped: ${printable(JSON.stringify(reason))}`;
}

function stop() {
  if (!running) return;
  running.abort();
  finish();
  say("Stopped");
}

function finish() {
  running = undefined;
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").disabled = true;
  byId("status").ariaBusy = "false";
}

async function copy() {
  const box = Object.assign(byId("command"), { value: curl(server.model, readRequest()) });
  try {
    await navigator.clipboard.writeText(box.value);
    say("Copied");
  } catch {
    // Browsers offer the clipboard only over HTTPS and on localhost.
    box.hidden = false;
    box.select();
    say("Copy the command below");
  }
}

function say(text) {
  byId("status").textContent = text;
}

/** A handler that runs `action`, and shows what goes wrong. */
function reporting(action) {
  return async (event) => {
    event?.preventDefault();
    byId("error").hidden = byId("command").hidden = true;
    try {
      await action();
    } catch (error) {
      say("");
      if (error.status === 401) askForKey();
      else showError(error);
    }
  };
}

function askForKey() {
  if (byId("key").value) showError(new Error("The server did not accept that key."));
  byId("unlock").hidden = false;
  byId("key").select();
}

function showError({ message, control, param }) {
  Object.assign(byId("error"), { textContent: printable(message), hidden: false });
  const culprit = control ?? controlNamed(message.split(/[:[]/)[0], param);
  if (culprit) reveal(culprit);
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  byId("theme").setAttribute("aria-pressed", dark);
}

const systemDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(systemDark.matches);
systemDark.addEventListener("change", ({ matches }) => setTheme(matches));
byId("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));

byId("unlock").addEventListener(
  "submit",
  reporting(() => (useKey(byId("key").value), connect())),
);
byId("request").addEventListener("submit", reporting(run));
byId("curl").addEventListener("click", reporting(copy));
byId("stop").addEventListener("click", stop);
document.addEventListener("keydown", (event) => {
  const inSetting = event.target.matches("#settings input");
  if (event.key === "Escape") stop();
  if (event.key !== "Enter" || event.isComposing || !server || !(event.ctrlKey || event.metaKey || inSetting)) return;
  event.preventDefault();
  byId("request").requestSubmit();
});
reporting(connect)();
