// Runs, and the three ways to fill one: by sampling, by a search, or as a branch of another.
//
// A run is plain data: what `Form.read` gave, and { id, number, started, origin, choices }. A branch's `origin` is
// { id, number, choice, position }. A choice is { tokens, ending, score }. Its `ending` is { finish, reason }, as the
// API's finish_reason and stop_reason, or else has the `finish` "abort" or "error".

import { generate } from "./client.js";
import { listSource } from "./json.js";

export const tokenId = ({ candidates, drawn }) => candidates[drawn].id;
export const tokenText = ({ candidates, drawn }) => candidates[drawn].text;

const MOST_CHOICES = 8; // the server refuses more; until it has, the page draws no more than these

export function newRun(given, number) {
  const count = Math.min(Math.max(Math.trunc(given.request.n ?? 1), 1), MOST_CHOICES);
  const started = Date.now();
  const choices = Array.from({ length: count }, () => ({ tokens: [] }));
  return { ...given, id: `${started}-${number}`, number, started, choices };
}

/** A run with `parent`'s prompt and settings, and its tokens before `position`. It is one choice, and no search. */
export function newBranch(parent, choice, position, number) {
  const isKept = ([name]) => !/^(n|search)(\.|$)/.test(name);
  const kept = (object) => Object.fromEntries(Object.entries(object).filter(isKept));
  const { model, prompt, settings, request, texts } = parent;
  const run = newRun({ model, prompt, settings: kept(settings), request: kept(request), texts: kept(texts) }, number);
  run.origin = { id: parent.id, number: parent.number, choice, position };
  run.choices[0].tokens = parent.choices[choice].tokens.slice(0, position);
  return run;
}

/** Fills a new run's choices, and yields after each change. */
export const fillRun = (run, signal) => (run.request.search ? search(run, signal) : sample(run, signal));

async function* sample(run, signal) {
  for await (const piece of generate(run.request, signal)) {
    run.choices[piece.index].tokens.push(...piece.tokens);
    if (piece.finish_reason) run.choices[piece.index].ending = endingOf(piece);
    yield;
  }
}

/** Fills a branch, which goes on from the token `id`, and yields after each change. */
export async function* fillBranch(run, id, signal) {
  const [choice] = run.choices;
  const ids = [...choice.tokens.map(tokenId), id];
  // Only a step makes a record, so the tokens are stepped through again from the first that has one.
  const firstRecord = choice.tokens.findIndex(({ records }) => Object.keys(records).length);
  let position = firstRecord < 0 ? choice.tokens.length : firstRecord;
  const request = { ...run.request, chosen_ids: listSource(ids), explain_from: String(position) };
  for await (const piece of generate(request, signal)) {
    for (const token of piece.tokens) {
      if (position === ids.length - 1) token.isChosen = true;
      if (position++ === choice.tokens.length) choice.tokens.push(token);
    }
    if (piece.finish_reason) choice.ending = endingOf(piece);
    yield;
  }
}

/** The search gives only ids and scores. Each output is then explained, even if the search failed to find the rest. */
async function* search(run, signal) {
  const found = run.choices.map(() => ({ ids: [] }));
  let failure;
  try {
    for await (const piece of generate(run.request, signal)) {
      found[piece.index].ids.push(...piece.token_ids);
      if (!piece.finish_reason) continue;
      found[piece.index].ending = endingOf(piece);
      run.choices[piece.index].score = piece.score;
      yield;
    }
  } catch (error) {
    failure = error;
  }
  for (const [index, output] of found.entries()) {
    if (output.ending) yield* explain(run, run.choices[index], output, signal);
  }
  if (failure) throw failure;
}

async function* explain(run, choice, { ids, ending }, signal) {
  const pieces = ids.length ? generate({ ...run.request, n: "1", chosen_ids: listSource(ids) }, signal) : [];
  for await (const piece of pieces) {
    choice.tokens.push(...piece.tokens.map((token) => ({ ...token, isChosen: true })));
    if (choice.tokens.length >= ids.length) break;
    yield;
  }
  choice.ending = ending;
  yield;
}

const endingOf = ({ finish_reason, stop_reason }) => ({ finish: finish_reason, reason: stop_reason });
