// The runs on view, one or two side by side, and which of their tokens is picked.

import { originOf, runName } from "./captions.js";
import { Chart } from "./chart.js";
import { ChoiceView } from "./choice_view.js";
import { chanceRemark, differenceTable, partingLine, partings } from "./compare.js";
import { hideDetail, showDetail } from "./detail.js";
import { button, byId, element, printable } from "./dom.js";

export class Output {
  runs = [];
  #actions;
  #views = []; // for each run, those of its choices
  #picked;
  #partings; // as last shown, in JSON
  #chart = new Chart((position) => this.#picked && this.#goTo(this.#picked, position));

  /** `actions` has `branch`, `canBranch`, `close`, `isRunning`, `remove` and `reuse`. Each is given a run first. */
  constructor(actions) {
    this.#actions = actions;
  }

  show(runs) {
    const onPick = (view, position) => this.#pick(view, position);
    this.runs = runs;
    this.#views = runs.map((run) => run.choices.map((_, index) => new ChoiceView(run, index, onPick)));
    this.#picked = this.#partings = undefined;
    byId("panes").replaceChildren(...runs.map((run, side) => this.#pane(run, this.#views[side])));
    byId("differences").replaceChildren(...(runs.length > 1 ? [differenceTable(runs), chanceRemark(runs) ?? ""] : []));
    byId("comparison").hidden = runs.length < 2;
    byId("output").hidden = !runs.length;
    byId("welcome").hidden = runs.length > 0;
    byId("entropy").hidden = true;
    hideDetail();
    this.update();
  }

  /** Shows what the runs have gained since the last call. */
  update() {
    for (const view of this.#views.flat()) view.update(this.#actions.isRunning(view.run));
    if (this.runs.length > 1) this.#showPartings();
    if (this.#picked) this.#chart.update();
    else this.#pickFirst();
  }

  #pane(run, views) {
    const name = runName(run);
    const action = (text, act) => button(text, () => act(run), { class: "quiet", "aria-label": `${text}: ${name}` });
    const heading = element(
      "div",
      { class: "heading" },
      element("h2", {}, name, " ", element("small", {}, originOf(run))),
      action("Use settings", this.#actions.reuse),
      action("Delete", this.#actions.remove),
      this.runs.length > 1 && action("Close", this.#actions.close),
    );
    const setting = ([field, source]) => element("li", {}, `${field} `, element("b", {}, printable(source)));
    const settings = element("ul", { "aria-label": "Settings" }, ...Object.entries(run.settings).map(setting));
    const asked = element("div", { class: "asked" }, element("p", { dir: "auto" }, printable(run.prompt)), settings);
    const choices = element("div", { class: "choices" }, ...views.map(({ node }) => node));
    return element("section", { class: "pane", tabindex: -1, "aria-label": name }, heading, asked, choices);
  }

  #showPartings() {
    const found = partings(this.runs);
    // Buttons that were made anew for each token could not be clicked while a run streams.
    const summary = JSON.stringify(found.map((parting) => parting.position ?? parting));
    if (summary === this.#partings) return;
    this.#partings = summary;
    const onPick = (side, index, position) => this.#goTo(this.#views[side][index], position);
    byId("partings").replaceChildren(...found.map((parting) => partingLine(this.runs, parting, onPick)));
    for (const { indices, position } of found.filter((parting) => parting.position !== undefined)) {
      for (const [side, index] of indices.entries()) {
        this.#views[side][index].markParting(position);
        if (!this.#picked) this.#views[side][index].scrollTo(position);
      }
    }
  }

  /** Opens the token where two runs part, where a branch begins, or else the first. */
  #pickFirst() {
    const views = this.#views.at(-1) ?? [];
    const parting = this.runs.length > 1 && partings(this.runs).find(({ position }) => position !== undefined);
    if (parting) return this.#goTo(views[parting.indices[1]], parting.position);
    const position = this.runs.at(-1)?.origin?.position ?? 0;
    const view = views.find(({ tokens }) => tokens.length > position);
    if (view) this.#goTo(view, position);
  }

  #goTo(view, position) {
    this.#pick(view, position);
    view.scrollTo(view.position);
  }

  #pick(view, wanted) {
    if (!view.tokens.length) return;
    const position = Math.min(Math.max(wanted, 0), view.tokens.length - 1);
    this.#picked?.deselect();
    if (this.#picked !== view) this.#chart.show(view.tokens, view.name);
    this.#picked = view;
    view.select(position);
    this.#chart.point(position);
    byId("entropy").hidden = false;
    const branch = (id) => this.#actions.branch(view.run, view.index, position, id);
    showDetail(view, position, this.#actions.canBranch(view.run) ? branch : undefined);
  }
}
