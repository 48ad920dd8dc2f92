// Parts of the form, made from JSON schemas. A part is { node, fields, read }, and `read` gives JSON source or undefined.

import { element } from "./dom.js";
import { Field } from "./field.js";
import { objectSource } from "./json.js";
import { resolve } from "./schema.js";

const DEEPEST = 3; // names in a path; an object further down is typed as JSON, which also ends a recursive schema

export function part(given, root, path, options = {}) {
  const schema = resolve(given, root);
  if (schema.discriminator && path.length <= DEEPEST) return oneOf(schema, root, path);
  if (schema.properties && path.length <= DEEPEST) return titled(members(schema, root, path), path);
  const field = new Field(schema, root, path, options);
  return { node: field.node, fields: [field], read: () => field.read() };
}

/** The sources of named parts, as an object. */
export const readAll = (parts) => Object.fromEntries(Object.entries(parts).map(([name, each]) => [name, each.read()]));

/** A part for each property of an object. `fixed` are the sources of members that have no field. */
function members(schema, root, path, fixed = {}) {
  const isParameter = path[0] !== "processors"; // a parameter is off until its required members are given
  const member = ([name, own]) => {
    const description = own.description ?? (isParameter ? root.properties[name]?.description : undefined);
    const placeholder = schema.required?.includes(name) ? (isParameter ? "off" : "required") : undefined;
    const about = isParameter ? schema.description : undefined;
    return [name, part({ ...own, ...(description && { description }) }, root, [...path, name], { placeholder, about })];
  };
  const properties = Object.entries(schema.properties).filter(([name]) => !Object.hasOwn(fixed, name));
  const parts = Object.fromEntries(properties.map(member));
  return {
    node: element("fieldset", { "aria-label": path.at(-1) }, ...Object.values(parts).map(({ node }) => node)),
    fields: Object.values(parts).flatMap(({ fields }) => fields),
    read: () => objectSource({ ...fixed, ...readAll(parts) }),
  };
}

function titled(object, path) {
  object.node.prepend(element("legend", {}, path.at(-1)));
  return object;
}

/** A menu of kinds, such as a search's methods, and the fields of the kind that is picked. */
function oneOf({ discriminator: { propertyName, mapping }, description }, root, path) {
  const menu = new Field({ enum: Object.keys(mapping), description }, root, [...path, propertyName]);
  const kind = ([name, $ref]) => {
    const fixed = { [propertyName]: JSON.stringify(name) };
    return [name, members(resolve({ $ref }, root), root, [...path, name], fixed)];
  };
  const kinds = new Map(Object.entries(mapping).map(kind));
  for (const [name, each] of kinds) onlyWhen(each, () => menu.text === name);
  const node = element("fieldset", {}, menu.node, ...[...kinds.values()].map((each) => each.node));
  const fields = [menu, ...[...kinds.values()].flatMap((each) => each.fields)];
  return titled({ node, fields, read: () => kinds.get(menu.text)?.read() }, path);
}

/** A switch for a registered processor, and the fields of its config. */
export function processorPart({ name, description, always, config }) {
  const path = ["processors", name];
  const schema = resolve(config, config);
  const hasFields = schema.properties && !schema.additionalProperties;
  const toggle = new Field({ type: "boolean", default: always, description }, config, path);
  toggle.control.disabled = always;
  const inner = hasFields ? members(schema, config, path) : wholeConfig(config, path);
  onlyWhen(inner, () => toggle.control.checked);
  return {
    node: element("div", { class: "processor" }, toggle.node, inner.node),
    fields: [toggle, ...inner.fields],
    read: () => (toggle.control.checked ? (inner.read() ?? (always ? undefined : "{}")) : undefined),
  };
}

function wholeConfig(config, path) {
  const whole = part({ description: "The whole config." }, config, [...path, "config"]);
  return { ...whole, node: element("fieldset", { "aria-label": path.at(-1) }, whole.node) };
}

/** The part's fields are sent, and shown, only while `condition` holds. */
function onlyWhen({ fields }, condition) {
  for (const field of fields) field.conditions.push(condition);
}
