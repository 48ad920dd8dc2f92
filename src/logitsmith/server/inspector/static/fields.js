// Form fields made from JSON schemas. A field is { node, read }, and `read` gives JSON source or undefined.
// Source, since a JavaScript number cannot hold every 64-bit seed.

import { element } from "./dom.js";

const DEEPEST = 3; // names in a path; an object further down is typed as JSON, which also ends a recursive schema
const INTEGER = /^[+-]?\d+$/;
let made = 0;

export class BadField extends Error {
  constructor(control, problem) {
    super(`${control.name}: ${problem}`);
    this.control = control;
  }
}

/** JSON source for an object, from [name, source] pairs. Those without a source are left out. */
export function objectSource(pairs) {
  const given = pairs.filter(([, source]) => source !== undefined);
  return given.length
    ? `{${given.map(([name, source]) => `${JSON.stringify(name)}: ${source}`).join(", ")}}`
    : undefined;
}

/** One field for each property of an object's schema. */
export function objectFields(schema, root, path) {
  const parts = Object.entries(schema.properties ?? {}).map(([name, property]) => [
    name,
    field(property, root, [...path, name], { required: schema.required?.includes(name) }),
  ]);
  return {
    nodes: parts.map(([, part]) => part.node),
    read: () => objectSource(parts.map(([name, part]) => [name, part.read()])),
  };
}

export function field(given, root, path, { required = false, preset } = {}) {
  const schema = resolve(given, root);
  if (schema.properties && path.length <= DEEPEST) return nested(schema, root, path);
  const { control, read } = controlFor(schema, root);
  const id = `field-${made++}`;
  const help = element("span", { id: `${id}-help`, hidden: "" }, describe(schema));
  Object.assign(control, { id, name: path.join("."), spellcheck: false });
  control.setAttribute("aria-describedby", help.id);
  if (required) Object.assign(control, { placeholder: "required", ariaRequired: "true" });
  if (schema.placeholder) control.placeholder = schema.placeholder;
  if (preset !== undefined) control.defaultValue = preset;
  const title = element("label", { for: id }, path.at(-1));
  return { node: element("div", { class: `field ${control.localName}` }, title, control, help), read };
}

function nested(schema, root, path) {
  const { nodes, read } = objectFields(path.length === 1 ? ofParameter(schema, root) : schema, root, path);
  return { node: element("fieldset", {}, element("legend", {}, path.at(-1)), ...nodes), read };
}

/** A parameter that is an object. Each member's help says what the whole is for, and an empty one leaves it off. */
function ofParameter({ description, properties, required = [] }, root) {
  const member = ([name, own]) => {
    const meaning = own.description ?? root.properties[name]?.description;
    const help = [meaning, description].filter(Boolean).join(" ");
    return [name, { ...own, description: help, placeholder: required.includes(name) ? "off" : undefined }];
  };
  return { properties: Object.fromEntries(Object.entries(properties).map(member)) };
}

/** The schema with its reference followed, and without the choice of null, which an empty field stands for. */
export function resolve(schema, root) {
  const { $ref, anyOf, ...own } = schema;
  const options = anyOf?.filter((option) => option.type !== "null");
  if ($ref) return { ...root.$defs?.[$ref.split("/").at(-1)], ...own };
  if (options?.length === 1) return { ...resolve(options[0], root), ...own };
  return options ? { ...own, anyOf: options } : own;
}

function controlFor(schema, root) {
  if (schema.type === "boolean" && typeof schema.default === "boolean") return checkbox(schema);
  if (schema.enum || "const" in schema) return menu(schema.enum ?? [schema.const], schema);
  if (schema.type === "boolean") return menu([true, false], schema);
  if (schema.type === "number" || schema.type === "integer") return typed("input", schema, shown(schema), number);
  if (schema.type === "string") return typed("textarea", schema, schema.default ?? "", (text) => JSON.stringify(text));
  return typed("textarea", schema, example(schema, root), (text, control) => json(text, control, schema, root));
}

function checkbox(schema) {
  const control = element("input", { type: "checkbox", checked: schema.default ? "" : undefined });
  return { control, read: () => (control.checked === schema.default ? undefined : String(control.checked)) };
}

function menu(values, schema) {
  const options = values.map((value) => element("option", { value: JSON.stringify(value) }, String(value)));
  const unset = element("option", { value: "" }, schema.default == null ? "" : `default: ${schema.default}`);
  const control = element("select", {}, unset, ...options);
  return { control, read: () => control.value || undefined };
}

function typed(tag, schema, placeholder, parse) {
  const control = element(tag, { placeholder, rows: tag === "textarea" ? 1 : undefined });
  const isEmpty = () => (schema.type === "string" ? control.value : control.value.trim()) === "";
  return { control, read: () => (isEmpty() ? undefined : parse(control.value, control)) };
}

function number(text, control) {
  if (INTEGER.test(text.trim())) return String(BigInt(text.trim()));
  if (Number.isFinite(Number(text))) return String(Number(text));
  throw new BadField(control, `must be a number such as 0.5, got ${text}`);
}

/** JSON as typed. A list may go without its brackets, and strings, one to a line, without their quotes. */
function json(text, control, schema, root) {
  const items = schema.type === "array" ? resolve(schema.items ?? {}, root) : undefined;
  const wantsText = takesText(items ?? schema);
  const source = items && !text.trim().startsWith("[") ? `[${text.trim()}]` : text.trim();
  const bare = wantsText && !/^\s*["[]/.test(text) && !(items && text.includes(",")); // "a, b" may be one or two
  if (bare) return JSON.stringify(items ? text.split("\n").filter(Boolean) : text);
  try {
    JSON.parse(source);
    return source.replace(/\s*\n\s*/g, " ");
  } catch {
    throw new BadField(control, `must be JSON, such as ${example(schema, root)}`);
  }
}

const takesText = (schema) => schema.type === "string" || schema.anyOf?.some((option) => option.type === "string");
const shown = (schema) => (schema.default == null ? "" : JSON.stringify(schema.default));

function example(given, root, depth = 0) {
  const schema = resolve(given, root);
  const inner = (part) => example(part ?? {}, root, depth + 1);
  if (depth > DEEPEST) return "…";
  if (takesText(schema)) return '"text"';
  if (schema.discriminator) {
    const { propertyName, mapping } = schema.discriminator;
    return objectSource([[propertyName, JSON.stringify(Object.keys(mapping)[0])]]);
  }
  if (schema.type === "integer" || schema.type === "number") return schema.type === "integer" ? "42" : "1.5";
  if (schema.type === "array") return `[${inner(schema.items)}, …]`;
  return schema.additionalProperties?.type ? `{"42": ${inner(schema.additionalProperties)}}` : "{…}";
}

function describe(schema) {
  const signs = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
  const bounds = Object.keys(signs).filter((key) => Math.abs(schema[key]) < 1e9);
  const range = bounds.map((key) => `${signs[key]} ${schema[key]}`).join(", ");
  return [schema.description?.replaceAll("`", ""), range && `(${range})`].filter(Boolean).join(" ");
}
