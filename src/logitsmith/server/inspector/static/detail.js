// One token's table: a row for each candidate and a column for each stage.

import { button, byId, counted, element, label, printable, rounded } from "./dom.js";

const scroller = byId("stages").parentNode;

/** `onBranch` is given a candidate's id. Without it, the table offers no branch. */
export function showDetail({ tokens, name }, position, onBranch) {
  const token = tokens[position];
  const { candidates, drawn, stages, notes } = token;
  // A card that shrank would scroll the page, and move the tokens from under the pointer.
  byId("detail").style.minHeight = `${byId("detail").offsetHeight}px`;
  byId("detail-title").replaceChildren(`Token ${position + 1} `, spelling(candidates[drawn].text));
  byId("summary").textContent = `${name} · ${chances(token)}`;
  byId("stages").replaceChildren(
    element("thead", {}, element("tr", {}, element("th", { scope: "col" }, "Candidate"), ...stages.map(heading))),
    element("tbody", {}, ...candidates.map((_, index) => candidateRow(token, index, onBranch))),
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

export function hideDetail() {
  byId("detail").hidden = true;
}

function chances({ stages, drawn }) {
  const remover = stages.find(({ probabilities }) => probabilities[drawn] === null);
  const last = remover ? `removed by ${remover.name}` : `${percent(stages.at(-1).probabilities[drawn])} after the last stage`;
  return `${percent(stages[0].probabilities[drawn] ?? 0)} from the model, ${last}`;
}

/** Says so while later stages are out of sight, since many systems hide scroll bars. */
function markOverflow() {
  const { scrollLeft, scrollWidth, clientWidth } = scroller;
  byId("more").classList.toggle("unseen", scrollLeft + clientWidth > scrollWidth - 2);
}

/** Brings the first stage that is not wholly in sight up to the candidates, whose column stays in place. */
function showLaterStages() {
  const [candidates, ...stages] = [...byId("stages").rows[0].cells].map((cell) => cell.getBoundingClientRect());
  const { right } = scroller.getBoundingClientRect();
  const next = stages.find((stage) => stage.right > right + 1 && stage.left > candidates.right + 1);
  scroller.scrollLeft += next ? next.left - candidates.right : scroller.scrollWidth;
}

const sizes = new ResizeObserver(markOverflow);
for (const node of [byId("stages"), scroller]) sizes.observe(node);
scroller.addEventListener("scroll", markOverflow);
byId("more").addEventListener("click", showLaterStages);

function spelling(text) {
  const parts = text ? text.split(/([ \t\n]+)/) : [""];
  const shown = (part, at) => (at % 2 || !text ? element("span", {}, label(part)) : printable(part));
  return element("bdi", { title: label(text) }, ...parts.map(shown));
}

function heading(stage, index) {
  const effects = [
    stage.temperature !== null && `T = ${rounded(stage.temperature)}`,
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

function candidateRow(token, index, onBranch) {
  const { candidates, drawn, stages } = token;
  const { id, text } = candidates[index];
  const names = element("div", {}, spelling(text), " ", element("small", {}, String(id)), " ", mark(token, index, onBranch));
  const cells = stages.map((stage, at) => cell(stage, stages[at - 1], index));
  return element("tr", { class: index === drawn ? "drawn" : undefined }, element("th", { scope: "row" }, names), ...cells);
}

/** A badge on the token that was taken, and on each of the others a button to take it instead. */
function mark({ candidates, drawn, stages, isChosen }, index, onBranch) {
  if (index === drawn) return element("span", { class: "badge" }, isChosen ? "chosen" : "drawn");
  // A grammar cannot go on from a token that it forbids, and it may forbid one that an earlier stage had removed.
  const grammar = stages.find(({ name }) => name === "structured_outputs");
  if (!onBranch || grammar?.probabilities[index] === null) return undefined;
  const { id, text } = candidates[index];
  const attributes = { class: "quiet", "aria-label": `Branch at ${label(text)}`, title: "Go on from this token instead" };
  return button("branch", () => onBranch(id), attributes);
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
