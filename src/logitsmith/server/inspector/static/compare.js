// How two runs differ: in their settings, and in the first token where they part.

import { runName } from "./captions.js";
import { button, element, label, printable } from "./dom.js";
import { tokenId, tokenText } from "./run.js";

const EXCERPT = 60; // characters of a long value, from just before it differs; the run's pane has all of it
const LEAD = 15; // of those, the ones before the difference

/** [name, one run's value, the other's] for each that differs. A setting that is not set is undefined. */
export function differences(runs) {
  const [left, right] = runs.map(({ model, prompt, settings }) => ({ model, prompt: JSON.stringify(prompt), ...settings }));
  const names = [...new Set([...Object.keys(left), ...Object.keys(right)])];
  return names.filter((name) => left[name] !== right[name]).map((name) => [name, left[name], right[name]]);
}

export function differenceTable(runs) {
  const rows = differences(runs);
  if (!rows.length) return element("p", { class: "legend" }, "The prompts and the settings are the same.");
  const cell = (value) => element("td", {}, value === undefined ? element("i", {}, "not set") : printable(value));
  const row = ([name, ...values]) =>
    element("tr", {}, element("th", { scope: "row" }, name), ...excerpts(values).map(cell));
  const titles = ["Differs", ...runs.map(runName)].map((title) => element("th", { scope: "col" }, title));
  const head = element("thead", {}, element("tr", {}, ...titles));
  return element("table", { "aria-label": "Settings that differ" }, head, element("tbody", {}, ...rows.map(row)));
}

/** Two values that differ, each cut to the same stretch around the first difference. */
function excerpts(values) {
  const [left, right] = values.map((value) => [...(value ?? "")]);
  if (Math.max(left.length, right.length) <= EXCERPT) return values;
  let same = 0;
  while (same < left.length && left[same] === right[same]) same++;
  const start = Math.max(same - LEAD, 0);
  const end = start + EXCERPT;
  const cut = (all) => `${start ? "…" : ""}${all.slice(start, end).join("")}${all.length > end ? "…" : ""}`;
  return [left, right].map((all, side) => values[side] && cut(all));
}

/**
 * For each pair of choices: their `indices`, and the `position` of the first token that differs. While one choice is
 * only the start of the other, `position` is undefined.
 */
export function partings(runs) {
  return pairs(runs).map((indices) => {
    const [left, right] = runs.map((run, side) => run.choices[indices[side]].tokens);
    const shared = Math.min(left.length, right.length);
    const isSame = (one, other) => tokenId(one) === tokenId(other) && tokenText(one) === tokenText(other);
    const position = left.slice(0, shared).findIndex((token, at) => !isSame(token, right[at]));
    return { indices, shared, isEqualLength: left.length === right.length, position: position < 0 ? undefined : position };
  });
}

/** A branch goes with the choice that it left. Other choices go with those of the same number. */
function pairs([left, right]) {
  if (right.origin?.id === left.id) return [[right.origin.choice, 0]];
  if (left.origin?.id === right.id) return [[0, left.origin.choice]];
  return left.choices.slice(0, right.choices.length).map((_, index) => [index, index]);
}

/** `onPick` is given a side, a choice's index and a position. */
export function partingLine(runs, { indices, shared, isEqualLength, position }, onPick) {
  const hasChoices = runs.some(({ choices }) => choices.length > 1);
  const subject = hasChoices ? `Choice ${Math.max(...indices) + 1}: the runs` : "The runs";
  if (position === undefined) {
    const extent = isEqualLength ? "have the same tokens" : `agree up to token ${shared}, where the shorter one ends`;
    return element("p", {}, shared ? `${subject} ${extent}.` : `${subject} have no tokens to compare.`);
  }
  const token = (side) => {
    const text = label(tokenText(runs[side].choices[indices[side]].tokens[position]));
    return button(text, () => onPick(side, indices[side], position), { class: "token" });
  };
  return element("p", {}, `${subject} part at token ${position + 1}: `, token(0), " and ", token(1));
}

/** Says so if two runs could part with no help from their settings. */
export function chanceRemark(runs) {
  const [left, right] = runs.map(({ request }) => request.seed);
  const isDrawn = ({ settings }) => settings.temperature !== "0" && settings["search.method"] !== '"beam"';
  const isBranch = runs.some(({ origin }, side) => origin?.id === runs[1 - side].id);
  if (isBranch || !runs.some(isDrawn) || (left !== undefined && left !== "-1" && left === right)) return undefined;
  return element("p", { class: "legend" }, "Without a common seed, two runs can part by chance alone.");
}
