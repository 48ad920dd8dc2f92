// The sidebar: SamplingParams, grouped by stage, and each registered processor.

import { byId, element } from "./dom.js";
import { field, objectFields, objectSource, resolve } from "./fields.js";

const PRESETS = { max_tokens: 64, temperature: 0.8, top_p: 0.95 };
const GROUPS = {
  engine: "length, stopping and search",
  processors: "thinking and custom arguments",
  feedback: "mirostat, adaptive-p, early stops",
};
const OPEN = ["temperature", "truncation"];

/** Fills the sidebar, and returns a function that reads it as [name, JSON source] pairs. */
export function buildSettings({ params, processors }) {
  const fields = Object.entries(params.properties)
    .filter(([name, schema]) => name !== "processors" && schema.stage !== "observe")
    .map(([name, schema]) => ({
      name,
      stage: schema.stage,
      ...field(schema, params, [name], { preset: PRESETS[name] }),
    }));
  const stages = [...new Set(fields.map(({ stage }) => stage))];
  const nodesOf = (stage) => fields.filter((each) => each.stage === stage).map(({ node }) => node);
  const plugIns = processors.map(processorFields);
  byId("settings").replaceChildren(
    ...stages.map((stage) => group(GROUPS[stage] ?? stage, nodesOf(stage), OPEN.includes(stage))),
    group(
      "registered processors",
      plugIns.map(({ node }) => node),
      false,
    ),
  );
  markChanges();
  const pairs = (parts) => parts.map(({ name, read }) => [name, read()]);
  return () => [...pairs(fields), ["processors", objectSource(pairs(plugIns))]];
}

function group(title, nodes, open) {
  const summary = element("summary", {}, title, element("span", { class: "badge" }));
  return element("details", { open: open ? "" : undefined }, summary, ...nodes);
}

function processorFields({ name, description, always, config }) {
  const path = ["processors", name];
  const schema = resolve(config, config);
  const open = !schema.properties || schema.additionalProperties;
  const whole = open && field({ description: "The whole config." }, config, [...path, "config"]);
  const { nodes, read } = open ? { nodes: [whole.node], read: whole.read } : objectFields(schema, config, path);
  const toggle = field({ type: "boolean", default: always, description }, config, path);
  const control = toggle.node.querySelector("input");
  control.disabled = always;
  const node = element(
    "div",
    { class: "processor" },
    toggle.node,
    element("fieldset", { "aria-label": name }, ...nodes),
  );
  return { name, node, read: () => (control.checked ? (read() ?? (always ? undefined : "{}")) : undefined) };
}

/** Opens the way to a control, and puts the cursor in it. */
export function reveal(control) {
  byId("filter").value = "";
  filter();
  control.closest("details").open = true;
  control.setAttribute("aria-invalid", "true");
  control.focus();
}

/** The control that an error names: by the path that opens its message, or else by its parameter. */
export function controlNamed(...names) {
  const controls = [...byId("settings").querySelectorAll("[name]")];
  const filledPart = (name) =>
    controls.find((control) => control.name.startsWith(`${name}.`) && control.closest(".set"));
  return names.map((name) => controls.find((control) => control.name === name) ?? filledPart(name)).find(Boolean);
}

function markChanges() {
  for (const node of byId("settings").querySelectorAll(".field")) {
    const control = node.querySelector("[name]");
    const isSet = control.type === "checkbox" ? control.checked !== control.defaultChecked : control.value !== "";
    node.classList.toggle("set", isSet);
    control.removeAttribute("aria-invalid");
  }
  for (const details of byId("settings").children) {
    const count = details.querySelectorAll(".set:not(.processor fieldset *)").length;
    details.querySelector(".badge").textContent = count ? `${count} set` : "";
  }
}

function filter() {
  const wanted = byId("filter").value.trim().toLowerCase().replaceAll(/[ -]/g, "_");
  for (const details of byId("settings").children) {
    const parts = [...details.children].slice(1);
    const names = (part) => [...part.querySelectorAll("[name]")].map(({ name }) => name.toLowerCase());
    const members = details.querySelectorAll(":scope > fieldset > .field"); // of the parameters that are objects
    for (const part of [...parts, ...members]) part.hidden = !names(part).some((name) => name.includes(wanted));
    details.hidden = parts.every((part) => part.hidden);
    if (wanted) details.dataset.wasOpen ??= details.open;
    if (details.dataset.wasOpen) details.open = Boolean(wanted) || details.dataset.wasOpen === "true";
    if (!wanted) delete details.dataset.wasOpen;
  }
}

function showHelp({ target }) {
  const node = target.closest(".field");
  if (!node) return;
  const [title, , help] = node.children;
  byId("help").replaceChildren(element("b", {}, title.textContent), " ", help.textContent);
}

byId("filter").addEventListener("input", filter);
byId("settings").addEventListener("input", markChanges);
byId("settings").addEventListener("reset", () => setTimeout(markChanges)); // the event comes before the change
byId("settings").addEventListener("focusin", showHelp);
byId("settings").addEventListener("mouseover", showHelp);
