// Talking to the server. The API key stays in this module's memory.

import { objectSource } from "./fields.js";

let key = "";

class Refusal extends Error {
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
  throw new Refusal(response.status, (await response.json().catch(() => ({}))).error);
}

export const loadSchema = async () => (await call("inspector/schema")).json();

const route = (pairs) => (pairs.some(([name]) => name === "messages") ? "chat/completions" : "completions");

/** Yields each choice's pieces as they come. `pairs` are the request's names and JSON sources. */
export async function* generate(pairs, signal) {
  const body = objectSource([...pairs, ["stream", "true"]]);
  for await (const data of events(await call(`inspector/${route(pairs)}`, { method: "POST", body, signal }))) {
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
  for (let chunk = await next(); !chunk.done; chunk = await next()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length));
  }
}

/** The same request to the public API, for a POSIX shell. The key is named, never written out. */
export function curl(model, pairs) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const body = objectSource([["model", JSON.stringify(model)], ...pairs, ["stats", "true"]]);
  const lines = [
    `curl ${quoted(new URL(`v1/${route(pairs)}`, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    key && '-H "Authorization: Bearer $LOGITSMITH_API_KEY"',
    `-d ${quoted(body)}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}
