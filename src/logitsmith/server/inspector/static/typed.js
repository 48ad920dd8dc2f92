// From what is typed in a field to JSON source. Each reader gives undefined for a field that is empty.

import { BadJson, checkJson, listSource } from "./json.js";

const INTEGER = /^[+-]?\d+$/;
const JSON_LIST_OF_STRINGS = /^\s*\[\s*(["[\]]|$)/;
const JSON_LIST_OF_IDS = /^\s*\[\s*\d+(\s*,\s*\d+)*\s*\]\s*$/;
// A string in quotes, or else all up to a comma. The comma in 1,000 does not count.
const ITEM = /\s*"((?:[^"\\]|\\.)*)"\s*(?=,|$)|((?:(?<=\d),(?=\d)|[^,])+)/g;
const ESCAPE = /\\(["\\nrt]|u[\da-fA-F]{4})/g;

/** What is wrong with a field's text, and the index at which it goes wrong, if that is known. */
export class BadText extends Error {
  constructor(message, index) {
    super(message);
    this.index = index;
  }
}

export const readText = (text) => (text ? JSON.stringify(text) : undefined);

export function readTextOrIds(text) {
  return JSON_LIST_OF_IDS.test(text) ? readJson(text) : readText(text);
}

export function readNumber(typed) {
  const text = typed.trim();
  if (!text) return undefined;
  if (INTEGER.test(text)) return String(BigInt(text));
  if (Number.isFinite(Number(text))) return String(Number(text));
  throw new BadText(`must be a number such as 0.5, got ${text}`);
}

export const readJson = (text) => jsonBetween("", text, "");

/** A list may go without its brackets. A list of lists has them only if it opens with two. */
export function readList(text, { ofLists }) {
  const hasBrackets = (ofLists ? /^\s*\[\s*[[\]]/ : /^\s*\[/).test(text);
  return hasBrackets ? readJson(text) : jsonBetween("[", text, "]");
}

/** Strings between commas or on lines of their own, or a JSON list. Line breaks with nothing else are one string. */
export function readStrings(text) {
  if (!text) return undefined;
  if (JSON_LIST_OF_STRINGS.test(text) && text.trim() !== "[") return readJson(text);
  if (!text.trim()) return listSource([text]);
  const lines = text.split("\n").filter((line) => line.trim());
  return listSource(lines.flatMap(stringsOnLine));
}

/** A space that starts the line is kept, since " the" and "the" are different tokens. */
function stringsOnLine(line) {
  const bare = (text, index) => (index ? text.trim() : text.trimEnd());
  const items = [...line.matchAll(ITEM)].map((found) => found[1] ?? bare(found[2], found.index)).filter(Boolean);
  return items.length ? items.map(unescaped) : [line]; // a comma alone is itself the string
}

const unescaped = (text) => text.replace(ESCAPE, (escape) => JSON.parse(`"${escape}"`));

function jsonBetween(opening, text, closing) {
  if (!text.trim()) return undefined;
  try {
    checkJson(opening + text + closing);
  } catch (error) {
    if (!(error instanceof BadJson)) throw error;
    const index = Math.min(error.index - opening.length, text.length);
    const lines = text.slice(0, index).split("\n");
    const place = `line ${lines.length}, column ${lines.at(-1).length + 1}`;
    throw new BadText(`must be JSON, but ${place} should have ${error.expected}`, index);
  }
  return opening + text.trim().replace(/\s*\n\s*/g, " ") + closing;
}
