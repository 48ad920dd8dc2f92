// Talking to the server. The API key stays in this module's memory.

import { objectSource } from "./json.js";

let key = "";
let model; // that the server had when the page was loaded

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered with status ${status}.`);
    Object.assign(this, { status, param: error?.param });
  }
}

export function useKey(given) {
  // A header holds bytes, which `fetch` takes as one character each.
  key = String.fromCharCode(...new TextEncoder().encode(given.trim()));
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (error?.code === "model_not_found") throw new Error("The server now has another model. Reload the page.");
  throw new Refusal(response.status, error);
}

export async function loadSchema() {
  const schema = await (await call("inspector/schema")).json();
  model ??= schema.model;
  return schema;
}

// Naming the model keeps a server that was restarted with another from answering as if it were the first.
const bodyOf = (request) => objectSource({ model: JSON.stringify(model), ...request });

const route = (request) => (request.messages ? "chat/completions" : "completions");

function post(request, signal) {
  return call(`inspector/${route(request)}`, { method: "POST", body: bodyOf(request), signal });
}

/** Throws what the public API would say of a bad request. `request` has each field's JSON source. */
export const check = (request) => post({ ...request, check_only: "true" });

/** Yields each choice's pieces as they come. */
export async function* generate(request, signal) {
  for await (const data of events(await post({ ...request, stream: "true" }, signal))) {
    signal.throwIfAborted();
    if (data === "[DONE]") return;
    const { choices, error } = JSON.parse(data);
    if (error) throw new Refusal(undefined, error);
    yield* choices;
  }
  throw new Error("The connection was lost before the reply ended.");
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  try {
    for (let chunk = await next(); !chunk.done; chunk = await next()) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      yield* lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length));
    }
  } finally {
    reader.cancel().catch(() => {}); // frees the request's place in the batch, if the caller has left early
  }
}

/** The same request to the public API, for a POSIX shell. The key is named, never written out. */
export function curl(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const body = bodyOf({ ...request, stats: "true" });
  const lines = [
    `curl ${quoted(new URL(`v1/${route(request)}`, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    key && '-H "Authorization: Bearer $LOGITSMITH_API_KEY"',
    `-d ${quoted(body)}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}
