// One choice's tokens. It is a list box, so it is one stop for the Tab key.

import { choiceName, progressOf, scoreOf } from "./captions.js";
import { element, heat, label, printable } from "./dom.js";
import { tokenText } from "./run.js";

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
const LONG = 256; // tokens, past which a choice scrolls in its own box, so that the chart stays near

export class ChoiceView {
  position = 0; // of the token that was picked last
  #nodes = [];
  #box;
  #score = element("span", { class: "badge" });
  #progress = element("p", { class: "progress" });

  /** `onPick` is given this view and a position. */
  constructor(run, index, onPick) {
    Object.assign(this, { run, index, choice: run.choices[index], name: choiceName(run, index) });
    const attributes = { class: "text", role: "listbox", tabindex: 0, dir: "auto", "aria-orientation": "horizontal" };
    this.#box = element("div", { ...attributes, "aria-label": `Tokens of ${this.name.toLowerCase()}` });
    const hasTitle = run.choices.length > 1 || run.request.search;
    const title = hasTitle && element("h3", {}, `Choice ${index + 1} `, this.#score);
    this.node = element("div", { class: "choice" }, title, this.#box, this.#progress);
    this.#listen((position) => onPick(this, position));
  }

  get tokens() {
    return this.choice.tokens;
  }

  /** Shows the tokens that have come since the last call. */
  update(isRunning) {
    const box = this.#box;
    const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
    for (const token of this.tokens.slice(this.#nodes.length)) {
      const node = tokenNode(token, `token-${this.run.id}-${this.index}-${this.#nodes.length}`);
      if (node.classList.contains("word")) box.append(element("wbr"));
      box.append(node);
      this.#nodes.push(node);
    }
    box.classList.toggle("long", this.tokens.length > LONG);
    if (isRunning && isAtEnd) box.scrollTop = box.scrollHeight;
    this.#score.textContent = scoreOf(this.run, this.choice);
    this.#progress.textContent = progressOf(this.run, this.choice, isRunning);
    this.#progress.classList.toggle("failed", this.choice.ending?.finish === "error");
  }

  select(position) {
    this.position = position;
    this.#nodes[position].setAttribute("aria-selected", "true");
    this.#box.setAttribute("aria-activedescendant", this.#nodes[position].id);
  }

  deselect() {
    this.#nodes[this.position].setAttribute("aria-selected", "false");
  }

  markParting(position) {
    this.#nodes[position].classList.add("parting");
  }

  /** Scrolls a long choice's own box to a token, and leaves the page where it is. */
  scrollTo(position) {
    const [box, token] = [this.#box, this.#nodes[position]].map((node) => node.getBoundingClientRect());
    if (token.top < box.top || token.bottom > box.bottom) this.#box.scrollTop += token.top - box.top - box.height / 2;
  }

  #listen(pick) {
    const box = this.#box;
    // A press of the mouse gives focus too. Picking then would change the page before the click lands.
    box.addEventListener("focus", () => box.matches(":focus-visible") && pick(this.position));
    box.addEventListener("click", ({ target }) => pick(target === box ? this.position : this.#nodes.indexOf(target)));
    box.addEventListener("keydown", (event) => {
      if (!(event.key in MOVES) || event.altKey || event.metaKey) return;
      event.preventDefault();
      pick(this.position + MOVES[event.key]);
      this.#nodes[this.position]?.scrollIntoView({ block: "nearest" });
    });
  }
}

function tokenNode(token, id) {
  const { entropy } = token.stages[0];
  const title = `${label(tokenText(token))}, entropy ${entropy.toFixed(2)}`;
  const attributes = { id, title, role: "option", "aria-selected": "false", "aria-label": title };
  // A line breaks before a word's space and not after it, so that the token stays in one piece.
  const kind = token.piece.startsWith("\n") ? "newline" : /^ \S+$/.test(token.piece) ? "word" : undefined;
  return element("span", { ...attributes, class: kind, "--heat": heat(entropy) }, printable(token.piece));
}
