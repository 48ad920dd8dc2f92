// The chart of one choice. Its units are positions across and nats up, so a new token only adds a bar and widens the view.

import { byId, element, heat, printable, rounded, shape } from "./dom.js";

const NARROWEST = 48; // positions, so that the first bars are not huge
const MOST_RECORD_LINES = 4; // results.css has a colour and a dash for each
const MARGIN = 0.06; // of the height, above and below a record's line, so that its extremes are not on the frame

export class Chart {
  #svg = byId("chart");
  #tokens;
  #records; // the [position, value] points of each line, by its name
  #cursor;
  #bars;
  #line;
  #recordLines;
  #ceiling;
  #width;

  constructor(onPick) {
    this.#svg.addEventListener("click", ({ clientX }) => {
      const { left, width } = this.#svg.getBoundingClientRect();
      onPick(Math.floor(((clientX - left) / width) * this.#width));
    });
  }

  /** `tokens` may grow afterwards: see `update`. */
  show(tokens, name) {
    this.#tokens = tokens;
    this.#records = new Map();
    this.#cursor = shape("rect", { class: "cursor", x: -1, y: -100, width: 1, height: 100 });
    [this.#bars, this.#line, this.#recordLines] = [shape("g"), shape("polyline"), shape("g", { class: "records" })];
    this.#ceiling = 2;
    this.#svg.replaceChildren(this.#cursor, this.#bars, this.#line, this.#recordLines);
    this.#svg.setAttribute("aria-label", `Entropy of each token of ${name.toLowerCase()}`);
    byId("charted").textContent = name;
    this.update();
  }

  update() {
    for (const token of this.#tokens.slice(this.#line.points.numberOfItems)) this.#add(token);
    this.#width = Math.max(this.#tokens.length, NARROWEST);
    this.#svg.setAttribute("viewBox", `0 ${-this.#ceiling} ${this.#width} ${this.#ceiling}`);
    byId("ceiling").textContent = this.#ceiling;
    const lines = [...this.#records].map(([name, points], index) => this.#recordLine(name, points, index));
    this.#recordLines.replaceChildren(...lines.map(({ line }) => line));
    byId("record-keys").replaceChildren(...lines.map(({ key }) => key));
  }

  point(position) {
    this.#cursor.setAttribute("x", position);
  }

  #add({ stages, records }) {
    const position = this.#line.points.numberOfItems;
    const [before, after] = [stages[0].entropy, stages.at(-1).entropy];
    const bar = { x: position + 0.1, y: -before, width: 0.8, height: before, "--heat": heat(before) };
    this.#bars.append(shape("rect", bar));
    this.#line.points.appendItem(Object.assign(this.#svg.createSVGPoint(), { x: position + 0.5, y: -after }));
    this.#ceiling = Math.max(this.#ceiling, Math.ceil(before), Math.ceil(after));
    for (const [name, value] of Object.entries(records).flatMap(numbersIn)) {
      if (!this.#records.has(name) && this.#records.size < MOST_RECORD_LINES) this.#records.set(name, []);
      this.#records.get(name)?.push([position, value]);
    }
  }

  /** A record has units of its own, so its line spans the chart from its least value to its greatest. */
  #recordLine(name, points, index) {
    const values = points.map(([, value]) => value);
    const least = values.reduce((one, other) => Math.min(one, other));
    const greatest = values.reduce((one, other) => Math.max(one, other));
    const share = (value) => (greatest === least ? 0.5 : (value - least) / (greatest - least));
    const y = (value) => -this.#ceiling * (MARGIN + (1 - 2 * MARGIN) * share(value));
    const corners = points.map(([position, value]) => `${position + 0.5},${y(value)}`);
    const kind = `record-${index + 1}`;
    const range = greatest === least ? rounded(least) : `${rounded(least)} to ${rounded(greatest)}`;
    return {
      // The first point is given twice, so that a single record shows as a dot.
      line: shape("polyline", { class: kind, points: [corners[0], ...corners].join(" ") }),
      key: element("span", {}, element("i", { class: `stroke ${kind}` }), `${printable(name)}'s record, ${range}`),
    };
  }
}

/** [name, number] for a record that is a number or a boolean, and for each such member of a list or an object. */
function numbersIn([name, record]) {
  if (typeof record === "number" || typeof record === "boolean") return [[name, Number(record)]];
  if (record === null || typeof record !== "object") return [];
  const path = (key) => (Array.isArray(record) ? `${name}[${key}]` : `${name}.${key}`);
  return Object.entries(record).flatMap(([key, member]) => numbersIn([path(key), member]));
}
