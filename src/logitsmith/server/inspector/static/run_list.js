// The strip of all runs, newest first.

import { originOf, runName } from "./captions.js";
import { differences } from "./compare.js";
import { button, byId, element, printable } from "./dom.js";

const LONGEST = 120; // characters of a line in a card; the style sheet cuts it further

/** `shown` are the runs on view. `open` and `compare` are given a run. */
export function showRunList(runs, shown, { open, compare }) {
  const focused = byId("run-list").contains(document.activeElement) && document.activeElement.closest("li").dataset.id;
  const card = (run, index) => {
    const isShown = shown.includes(run);
    const lines = [run.prompt, changeIn(run, runs[index - 1])].map(line);
    const main = button(element("b", {}, runName(run)), () => open(run), { "aria-pressed": isShown });
    main.append(...lines);
    const attributes = { class: "quiet", "aria-label": `Compare with ${runName(run).toLowerCase()}` };
    const beside = !isShown && shown.length > 0 && button("Compare", () => compare(run), attributes);
    return element("li", { "data-id": run.id }, main, beside);
  };
  const cards = runs.map(card).reverse();
  byId("run-list").replaceChildren(...cards);
  byId("runs").hidden = !runs.length;
  cards.find((each) => each.dataset.id === focused)?.firstChild.focus();
}

const line = (text) => element("span", { dir: "auto" }, printable(text.slice(0, LONGEST)));

/** What sets a run apart from the one before it. */
function changeIn(run, previous) {
  if (run.origin) return originOf(run);
  if (!previous) return "";
  const changed = differences([previous, run]);
  const settings = changed.filter(([name]) => name !== "prompt");
  if (!settings.length) return changed.length ? "another prompt" : "the same again";
  return settings.map(([name, , value]) => (value === undefined ? `no ${name}` : `${name} ${value}`)).join(", ");
}
