// The choices' tokens, and which of them is picked. Each choice is a list box, so it is one stop for the Tab key.

import { Chart } from "./chart.js";
import { showDetail } from "./detail.js";
import { byId, element, heat, label, printable } from "./dom.js";

const MOVES = {
  ArrowLeft: -1,
  ArrowUp: -1,
  ArrowRight: 1,
  ArrowDown: 1,
  PageUp: -10,
  PageDown: 10,
  Home: -Infinity,
  End: Infinity,
};

export class Output {
  constructor() {
    this.chart = new Chart((position) => this.picked && this.#pick(this.picked, position));
  }

  start(count) {
    this.choices = Array.from({ length: count }, (_, index) => this.#choice(index));
    this.picked = undefined;
    const title = (index) => (count > 1 ? [element("h3", {}, `Choice ${index + 1}`)] : []);
    byId("choices").replaceChildren(...this.choices.flatMap(({ box }, index) => [...title(index), box]));
    this.chart.show([]);
    byId("output").hidden = false;
    byId("welcome").hidden = byId("detail").hidden = true;
  }

  add(index, token) {
    const choice = this.choices[index];
    const scroller = byId("choices");
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4;
    const node = tokenNode(token, `token-${index}-${choice.tokens.length}`);
    choice.box.append(...(node.className === "word" ? [element("wbr")] : []), node);
    choice.nodes.push(node);
    choice.tokens.push(token);
    if (atEnd && this.choices.length === 1) scroller.scrollTop = scroller.scrollHeight;
    if (this.picked === choice) this.chart.add(token);
    if (!this.picked) this.#pick(choice, 0);
  }

  #choice(index) {
    const attributes = { class: "text", role: "listbox", tabindex: 0, dir: "auto", "aria-orientation": "horizontal" };
    const box = element("div", { ...attributes, "aria-label": `Tokens of choice ${index + 1}` });
    const choice = { box, tokens: [], nodes: [], position: 0 };
    box.addEventListener("focus", () => this.#pick(choice, choice.position));
    box.addEventListener("click", ({ target }) => target !== box && this.#pick(choice, choice.nodes.indexOf(target)));
    box.addEventListener("keydown", (event) => {
      if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.#pick(choice, choice.position + MOVES[event.key])?.scrollIntoView({ block: "nearest" });
    });
    return choice;
  }

  #pick(choice, wanted) {
    if (!choice.tokens.length) return undefined;
    const position = Math.min(Math.max(wanted, 0), choice.tokens.length - 1);
    const node = choice.nodes[position];
    this.picked?.nodes[this.picked.position].setAttribute("aria-selected", "false");
    if (this.picked !== choice) this.chart.show(choice.tokens);
    this.picked = Object.assign(choice, { position });
    node.setAttribute("aria-selected", "true");
    choice.box.setAttribute("aria-activedescendant", node.id);
    this.chart.point(position);
    showDetail(choice.tokens[position], position);
    return node;
  }
}

function tokenNode({ piece, candidates, drawn, stages }, id) {
  const { entropy } = stages[0];
  const title = `${label(candidates[drawn].text)}, entropy ${entropy.toFixed(2)}`;
  const attributes = {
    id,
    title,
    role: "option",
    "aria-selected": "false",
    "aria-label": title,
    "--heat": heat(entropy),
  };
  // A line breaks before a word's space and not after it, so that the token stays in one piece.
  const kind = piece.startsWith("\n") ? "newline" : /^ \S+$/.test(piece) ? "word" : undefined;
  return element("span", { ...attributes, class: kind }, printable(piece));
}
