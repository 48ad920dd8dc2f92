// The entropy chart. Its units are positions across and nats up, so a new token only adds a bar and widens the view.

import { byId, heat, shape } from "./dom.js";

const NARROWEST = 48; // positions, so that the first bars are not huge

export class Chart {
  constructor(onPick) {
    this.svg = byId("chart");
    this.svg.addEventListener("click", ({ clientX }) => {
      const { left, width } = this.svg.getBoundingClientRect();
      onPick(Math.floor(((clientX - left) / width) * this.width));
    });
    this.show([]);
  }

  show(tokens) {
    this.cursor = shape("rect", { class: "cursor", x: -1, y: -100, width: 1, height: 100 });
    this.bars = shape("g");
    this.line = shape("polyline");
    this.ceiling = 2;
    this.svg.replaceChildren(this.cursor, this.bars, this.line);
    for (const token of tokens) this.#draw(token);
    this.#fit();
  }

  add(token) {
    this.#draw(token);
    this.#fit();
  }

  point(position) {
    this.cursor.setAttribute("x", position);
  }

  #draw({ stages }) {
    const position = this.line.points.numberOfItems;
    const [before, after] = [stages[0].entropy, stages.at(-1).entropy];
    this.bars.append(
      shape("rect", { x: position + 0.1, y: -before, width: 0.8, height: before, "--heat": heat(before) }),
    );
    this.line.points.appendItem(Object.assign(this.svg.createSVGPoint(), { x: position + 0.5, y: -after }));
    this.ceiling = Math.max(this.ceiling, Math.ceil(before), Math.ceil(after));
  }

  #fit() {
    this.width = Math.max(this.line.points.numberOfItems, NARROWEST);
    this.svg.setAttribute("viewBox", `0 ${-this.ceiling} ${this.width} ${this.ceiling}`);
    byId("ceiling").textContent = this.ceiling;
  }
}
