// One control for one value, with its label, its help, the JSON that it will send and its error.

import { element, printable } from "./dom.js";
import { defaultOf, describe, example, resolve, takes } from "./schema.js";
import { BadText, readJson, readList, readNumber, readStrings, readText, readTextOrIds } from "./typed.js";

let made = 0;

/** A value that cannot be sent. */
export class BadField extends Error {
  constructor(field, { message, index }) {
    super(`${field.name}: ${message}`);
    Object.assign(this, { field, index });
  }
}

export class Field {
  conditions = []; // the field is sent only while all of these functions give true, such as "its processor is on"
  #parse;
  #showsSource;
  #remark;

  /** `about` is added to the help: it says what the parameter that this field is a member of is for. */
  constructor(schema, root, path, { preset, placeholder, about } = {}) {
    const { control, parse, showsSource } = controlFor(schema, root);
    const id = `field-${made++}`;
    Object.assign(this, { control, name: path.join("."), title: path.at(-1), description: schema.description ?? "" });
    this.help = [describe(schema), about?.replaceAll("`", "")].filter(Boolean).join(" ");
    this.#parse = parse;
    this.#showsSource = showsSource;
    this.#remark = element("p", { id: `${id}-remark`, class: "remark", hidden: "" });
    Object.assign(control, { id, name: this.name, spellcheck: false, autocapitalize: "off" });
    control.setAttribute("aria-describedby", `${id}-remark ${id}-help`);
    if (placeholder) control.placeholder = placeholder;
    if (preset !== undefined) this.text = String(preset);
    this.initialText = this.text;
    const help = element("span", { id: `${id}-help`, hidden: "" }, this.help);
    const label = element("label", { for: id }, this.title);
    this.node = element("div", { class: `field ${control.localName}` }, label, control, this.#remark, help);
  }

  /** What the control holds, as a link carries it. */
  get text() {
    return this.control.type === "checkbox" ? String(this.control.checked) : this.control.value;
  }

  set text(text) {
    if (this.control.disabled) return;
    if (this.control.type === "checkbox") this.control.checked = text === "true";
    else this.control.value = text;
  }

  get isOn() {
    return this.conditions.every((holds) => holds());
  }

  /** JSON source, or undefined if the field keeps its default. */
  read() {
    try {
      return this.#parse(this.text);
    } catch (error) {
      throw error instanceof BadText ? new BadField(this, error) : error;
    }
  }

  /** Takes back any error, and shows whether the field is set and what it will send. */
  refresh() {
    let source;
    try {
      source = this.read();
      this.isSet = source !== undefined;
    } catch {
      this.isSet = true; // half-typed text is reported when it is sent, and not at every key
    }
    this.node.classList.toggle("set", this.isSet);
    this.node.classList.toggle("off", !this.isOn);
    this.control.removeAttribute("aria-invalid");
    this.#remark.removeAttribute("role");
    this.#say(this.#showsSource && source && source !== this.text ? `Sent as ${source}` : "");
  }

  showError(message) {
    this.control.setAttribute("aria-invalid", "true");
    this.#remark.setAttribute("role", "alert");
    this.#say(message);
  }

  #say(text) {
    Object.assign(this.#remark, { textContent: printable(text), hidden: !text });
  }
}

function controlFor(schema, root) {
  if (schema.type === "boolean" && typeof schema.default === "boolean") return checkbox(schema);
  if (schema.enum || "const" in schema) return menu(schema.enum ?? [schema.const], schema);
  if (schema.type === "boolean") return menu([true, false], schema);
  if (schema.type === "number" || schema.type === "integer") {
    return { control: element("input", { placeholder: defaultOf(schema), enterkeyhint: "go" }), parse: readNumber };
  }
  if (schema.type === "string") return textarea(schema.default ?? "", readText, false);
  if (takes(schema, "string")) return textOrOther(schema);
  if (schema.type !== "array") return textarea(example(schema, root), readJson, false);
  const items = resolve(schema.items ?? {}, root);
  if (takes(items, "string")) return textarea("one, another, \\n", readStrings, true);
  return textarea(example(schema, root), (text) => readList(text, { ofLists: items.type === "array" }), true);
}

function checkbox(schema) {
  const control = element("input", { type: "checkbox", checked: schema.default ? "" : undefined });
  return { control, parse: (text) => (text === String(schema.default) ? undefined : text) };
}

function menu(values, schema) {
  const options = values.map((value) => element("option", { value: String(value) }, String(value)));
  const unset = element("option", { value: "" }, schema.default == null ? "" : `default: ${schema.default}`);
  const parse = (text) => JSON.stringify(values.find((value) => text && String(value) === text));
  return { control: element("select", {}, unset, ...options), parse };
}

/** Text or token ids, as in `prediction`. A plug-in's other unions are JSON if they open as JSON does. */
function textOrOther(schema) {
  const isIds = (option) => option.items?.type === "integer";
  if (schema.anyOf.every((option) => option.type === "string" || isIds(option))) {
    return textarea("text, or [42, …]", readTextOrIds, false);
  }
  return textarea("text or JSON", (text) => (/^\s*["[{]/.test(text) ? readJson(text) : readText(text)), true);
}

function textarea(placeholder, parse, showsSource) {
  return { control: element("textarea", { placeholder, rows: 1 }), parse, showsSource };
}
