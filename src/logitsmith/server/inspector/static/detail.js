// One token's table: a row for each candidate and a column for each stage.

import { byId, counted, element, label, printable } from "./dom.js";

export function showDetail(token, position) {
  const { candidates, drawn, stages, notes } = token;
  const chance = (stage) => percent(stage.probabilities[drawn] ?? 0);
  byId("detail-title").replaceChildren(`Token ${position + 1} `, spelling(candidates[drawn].text));
  byId("summary").textContent = `${chance(stages[0])} from the model, ${chance(stages.at(-1))} when drawn`;
  byId("stages").replaceChildren(
    element("thead", {}, element("tr", {}, element("th", { scope: "col" }, "Candidate"), ...stages.map(heading))),
    element("tbody", {}, ...candidates.map((_, index) => candidateRow(token, index))),
    element(
      "tfoot",
      {},
      totals("Tokens left", stages, ({ left }) => left.toLocaleString("en")),
      totals("Model's mass left", stages, ({ mass }) => percent(mass)),
      totals("Entropy, nats", stages, ({ entropy }) => entropy.toFixed(2)),
    ),
  );
  byId("notes").replaceChildren(...Object.entries(notes).flatMap(note));
  byId("detail").hidden = false;
}

/** Says so while later stages are out of sight, since many systems hide scroll bars. */
function markOverflow() {
  const { scrollLeft, scrollWidth, clientWidth } = byId("stages").parentNode;
  byId("more").hidden = scrollLeft + clientWidth > scrollWidth - 2;
}

const sizes = new ResizeObserver(markOverflow);
for (const node of [byId("stages"), byId("stages").parentNode]) sizes.observe(node);
byId("stages").parentNode.addEventListener("scroll", markOverflow);
byId("more").addEventListener("click", () => byId("stages").parentNode.scrollBy({ left: 360 }));

function spelling(text) {
  const parts = text ? text.split(/([ \t\n]+)/) : [""];
  const mark = (part, at) => (at % 2 || !text ? element("span", {}, label(part)) : printable(part));
  return element("bdi", { title: label(text) }, ...parts.map(mark));
}

function heading(stage, index) {
  const effects = [
    stage.temperature !== null && `T = ${Number(stage.temperature.toPrecision(3))}`,
    stage.removed && `removed ${stage.removed.toLocaleString("en")}`,
    stage.moved && `moved ${counted(stage.moved, "logit")}`,
  ];
  const effect = index ? effects.filter(Boolean).join(", ") || (!stage.remark && "no change") : "as given";
  return element(
    "th",
    { scope: "col" },
    element("code", {}, stage.name),
    effect && element("small", {}, effect),
    stage.remark ? element("small", { class: "remark" }, printable(stage.remark)) : undefined,
  );
}

function candidateRow({ candidates, drawn, stages }, index) {
  const { id, text } = candidates[index];
  const mark = index === drawn && element("span", { class: "badge" }, "drawn");
  const title = element("th", { scope: "row" }, spelling(text), " ", element("small", {}, String(id)), " ", mark);
  const cells = stages.map((stage, at) => cell(stage, stages[at - 1], index));
  return element("tr", { class: index === drawn ? "drawn" : undefined }, title, ...cells);
}

function cell(stage, previous, index) {
  const [probability, shift] = [stage.probabilities[index], stage.shifts[index]];
  if (probability === null) {
    const removedHere = previous && previous.probabilities[index] !== null;
    return element("td", {}, removedHere && element("span", { class: "removed" }, "removed"));
  }
  const size = Number(Math.abs(shift).toPrecision(Math.abs(shift) < 1 ? 2 : 3));
  const amount = size < 1e5 ? String(size) : size.toExponential(0);
  const chip = shift !== 0 && element("span", { class: shift > 0 ? "up" : "down" }, (shift > 0 ? "+" : "−") + amount);
  return element("td", {}, element("div", { class: "share", "--share": probability }, percent(probability), chip));
}

function totals(title, stages, show) {
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, title),
    ...stages.map((stage) => element("td", {}, show(stage))),
  );
}

function note([name, value]) {
  return [element("dt", {}, `Note from ${name}`), element("dd", {}, printable(JSON.stringify(value)))];
}

function percent(share) {
  if (share < 0.00005) return "<0.01%";
  if (share > 0.9995) return share > 1 - 1e-12 ? "100%" : ">99.9%";
  return `${(100 * share).toFixed(share < 0.01 ? 2 : 1)}%`;
}
