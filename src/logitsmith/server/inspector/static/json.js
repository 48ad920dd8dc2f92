// JSON as source text. Requests are built from source, since a JavaScript number cannot hold every 64-bit seed.

const STRING = /"(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"/y;
const SCALAR = /-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?|true|false|null/y;
const SPACE = /[ \t\r\n]*/y;

/** JSON source for an object, from the sources of its members. Undefined if no member has a source. */
export function objectSource(sources) {
  const given = Object.entries(sources).filter(([, source]) => source !== undefined);
  if (!given.length) return undefined;
  return `{${given.map(([name, source]) => `${JSON.stringify(name)}: ${source}`).join(", ")}}`;
}

export const listSource = (values) => `[${values.map((value) => JSON.stringify(value)).join(", ")}]`;

export class BadJson extends Error {
  constructor(expected, index) {
    super(`expected ${expected}`);
    Object.assign(this, { expected, index });
  }
}

/** Throws a BadJson with the first fault's index, which a browser's JSON.parse gives for only some faults. */
export function checkJson(text) {
  let index = 0;

  function skipSpace() {
    SPACE.lastIndex = index;
    index += SPACE.exec(text)[0].length;
  }

  function take(wanted) {
    skipSpace();
    if (wanted instanceof RegExp) wanted.lastIndex = index;
    const found = wanted instanceof RegExp ? wanted.exec(text)?.[0] : text.startsWith(wanted, index) && wanted;
    if (found) index += found.length;
    return Boolean(found);
  }

  function fail(expected) {
    throw new BadJson(expected, index);
  }

  function string() {
    if (take(STRING)) return true;
    if (text[index] === '"') fail("a string that ends on its line and has only JSON's escapes");
    return false;
  }

  function member() {
    if (!string()) fail("a name in double quotes");
    if (!take(":")) fail("a colon");
    value();
  }

  function items(item, closer) {
    if (take(closer)) return;
    do item();
    while (take(","));
    if (!take(closer)) fail(`a comma or ${closer}`);
  }

  function value() {
    if (take("{")) items(member, "}");
    else if (take("[")) items(value, "]");
    else if (!string() && !take(SCALAR)) fail("a value");
  }

  value();
  skipSpace();
  if (index < text.length) fail("nothing more");
}
