// Building elements. Strings only ever become text nodes, so nothing that a model writes is read as markup.

// Controls but for tab and newline, line separators and direction overrides.
const UNSAFE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const HOTTEST = 5; // nats

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function button(text, onClick, attributes = {}) {
  const node = element("button", { type: "button", ...attributes }, text);
  node.addEventListener("click", onClick);
  return node;
}

export function shape(tag, attributes = {}) {
  return fill(document.createElementNS(byId("chart").namespaceURI, tag), attributes, []);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) continue;
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child || child === ""));
  return node;
}

/** The text, with whatever would be invisible or would reorder its neighbours spelled out. */
export function printable(text) {
  return text.replace(UNSAFE, (found) => `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** One token on one line, with its white space in sight. */
export function label(text) {
  return printable(text).replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "∅";
}

/** An entropy as a place on the colour ramp, from 0 to 1. */
export const heat = (entropy) => Math.min(entropy / HOTTEST, 1).toFixed(3);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** A number to three significant digits, without trailing zeros. */
export const rounded = (number) => String(Number(number.toPrecision(3)));

/** Runs `action` at once, and then at most once in each period for as long as calls keep coming. */
export function throttled(action, milliseconds) {
  let timer;
  let isOwed = false;
  function call() {
    isOwed = timer !== undefined;
    if (isOwed) return;
    timer = setTimeout(call.flush, milliseconds);
    action();
  }
  call.cancel = () => {
    clearTimeout(timer);
    [timer, isOwed] = [undefined, false];
  };
  call.flush = () => {
    const wasOwed = isOwed;
    call.cancel();
    if (wasOwed) call();
  };
  return call;
}
