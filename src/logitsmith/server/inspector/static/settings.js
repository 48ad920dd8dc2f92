// The sidebar: SamplingParams, grouped by stage, and each registered processor.

import { byId, element } from "./dom.js";
import { clearFilter, watchFilter } from "./filter.js";
import { objectSource } from "./json.js";
import { part, processorPart, readAll } from "./parts.js";

const PRESETS = { max_tokens: 64, temperature: 0.8, top_p: 0.95 };
const TITLES = {
  engine: "length, stopping and search",
  processors: "thinking and custom arguments",
  feedback: "mirostat, adaptive-p, early stops",
};
const OPEN = ["temperature", "truncation"];

export class Settings {
  #parameters = {};
  #processors;
  #groups;

  constructor({ params, processors }) {
    const stages = new Map();
    for (const [name, schema] of Object.entries(params.properties)) {
      if (name === "processors" || schema.stage === "observe") continue;
      this.#parameters[name] = part(schema, params, [name], { preset: PRESETS[name] });
      stages.set(schema.stage, [...(stages.get(schema.stage) ?? []), this.#parameters[name]]);
    }
    this.#processors = Object.fromEntries(processors.map((processor) => [processor.name, processorPart(processor)]));
    this.#groups = [...stages].map(([stage, parts]) => group(TITLES[stage] ?? stage, parts, OPEN.includes(stage)));
    this.#groups.push(group("registered processors", Object.values(this.#processors), false));
    this.fields = this.#groups.flatMap(({ fields }) => fields);
    byId("settings").replaceChildren(...this.#groups.map(({ node }) => node));
    byId("settings").addEventListener("input", () => this.#refresh());
    byId("settings").addEventListener("focusin", ({ target }) => this.#showHelp(target));
    byId("sidebar").addEventListener("focusin", ({ target }) => keepClearOfHelp(target));
    byId("settings").addEventListener("mouseover", ({ target }) => this.#showHelp(target));
    watchFilter(this.#groups);
    this.#refresh();
  }

  /** The JSON source of each parameter that is set. Throws a BadField. */
  read() {
    const sources = { ...readAll(this.#parameters), processors: objectSource(readAll(this.#processors)) };
    return Object.fromEntries(Object.entries(sources).filter(([, source]) => source !== undefined));
  }

  /** The JSON source of each field that is sent, by its path, for comparing two runs. */
  sent() {
    const sent = this.fields.filter((field) => field.isOn && field.isSet);
    return Object.fromEntries(sent.map((field) => [field.name, field.read()]));
  }

  /** The text of each field that differs from that of a new page. */
  texts() {
    const changed = this.fields.filter((field) => field.text !== field.initialText);
    return Object.fromEntries(changed.map((field) => [field.name, field.text]));
  }

  /** The reverse of `texts`. Returns the names that could not be set: unknown, or with an impossible text. */
  fill(texts) {
    for (const field of this.fields) {
      field.text = texts[field.name] ?? field.initialText;
      if (field.text !== texts[field.name]) field.text = field.initialText;
    }
    this.#refresh();
    const isTaken = (name) => this.fields.some((field) => field.name === name && field.text === texts[name]);
    return Object.keys(texts).filter((name) => !isTaken(name));
  }

  /** The field that a path in an error names. A server's path may stop short of the field, or skip a search's method. */
  fieldAt(path) {
    const names = path.split(/[.[]/);
    const isRelated = ({ name }) => name === names[0] || name.startsWith(`${names[0]}.`);
    const shared = ({ name }) => name.split(".").filter((each) => names.includes(each)).length;
    const related = this.fields.filter((field) => field.isOn && isRelated(field));
    const ranked = related.toSorted((one, other) => shared(other) - shared(one) || other.isSet - one.isSet);
    return ranked.find(({ name }) => name === path) ?? ranked[0];
  }

  /** Opens the way to a field, and puts the cursor in it: at `index`, if one is given. */
  reveal({ control }, index) {
    clearFilter();
    control.closest("details").open = true;
    control.focus({ preventScroll: true });
    if (index !== undefined) control.setSelectionRange(index, index + 1);
    control.closest(".field").scrollIntoView({ block: "center" });
  }

  clearErrors() {
    this.#refresh();
  }

  #refresh() {
    for (const field of this.fields) field.refresh();
    for (const { badge, parts } of this.#groups) {
      const count = parts.filter(({ fields }) => fields.some((field) => field.isOn && field.isSet)).length;
      badge.textContent = count ? `${count} set` : "";
    }
  }

  #showHelp(target) {
    const field = this.fields.find(({ node }) => node.contains(target));
    if (field) byId("help").replaceChildren(element("b", {}, field.title), " ", field.help);
  }
}

function group(title, parts, isOpen) {
  const badge = element("span", { class: "badge" });
  const summary = element("summary", {}, title, badge);
  const node = element("details", { open: isOpen ? "" : undefined }, summary, ...parts.map((each) => each.node));
  return { node, badge, parts, fields: parts.flatMap(({ fields }) => fields) };
}

/** On a phone the help lies over the form, and its height has just changed with its text. */
function keepClearOfHelp(target) {
  document.documentElement.style.scrollPaddingBottom = `${byId("help").offsetHeight + 8}px`;
  // A click must not move what it is about to land on.
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest" });
}
