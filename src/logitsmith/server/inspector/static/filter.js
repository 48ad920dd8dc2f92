// The box that finds a parameter, by its name or by the words of its description.

import { byId } from "./dom.js";

const box = byId("filter");
const wasOpen = new Map(); // of each group, from before the search
let groups = [];

export function watchFilter(given) {
  groups = given;
  box.addEventListener("input", filter);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    event.stopPropagation(); // elsewhere, Escape stops the run
    clearFilter();
  });
}

export function clearFilter() {
  box.value = "";
  filter();
}

function filter() {
  const query = box.value.trim().toLowerCase();
  for (const { node, parts } of groups) {
    for (const part of parts) filterPart(part, query);
    node.hidden = parts.every((part) => part.node.hidden);
    if (query && !wasOpen.has(node)) wasOpen.set(node, node.open);
    if (wasOpen.has(node)) node.open = Boolean(query) || wasOpen.get(node);
  }
  if (!query) wasOpen.clear();
  byId("no-match").hidden = groups.some(({ node }) => !node.hidden);
}

/** A part with a switch or a menu of kinds is shown whole, since its other fields do nothing without that one. */
function filterPart({ node, fields }, query) {
  const found = fields.filter((field) => matches(field, query));
  const isShownWhole = fields.some(({ conditions }) => conditions.length);
  for (const field of fields) field.node.hidden = !isShownWhole && !found.includes(field);
  node.hidden = !found.length;
}

function matches({ name, description }, query) {
  if (name.toLowerCase().includes(query.replaceAll(/[ -]/g, "_"))) return true;
  const wanted = query.split(/\s+/);
  const words = `${name} ${description}`.toLowerCase().split(/[^\p{L}\d]+/u);
  return wanted.every((start) => words.some((word) => word.startsWith(start)));
}
