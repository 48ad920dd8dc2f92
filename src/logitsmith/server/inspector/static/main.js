// Wires the page together.

import { Address } from "./address.js";
import { check, curl, loadSchema, useKey } from "./client.js";
import { copy } from "./clipboard.js";
import { byId } from "./dom.js";
import { Experiment } from "./experiment.js";
import { Form } from "./form.js";
import { clearMessages, hideNotices, say, showBanner, showError } from "./messages.js";
import { watchTheme } from "./theme.js";

let form, address, experiment; // made once the server has answered

async function connect() {
  const server = await loadSchema();
  byId("model").textContent = server.model;
  byId("unlock").hidden = true;
  if (!form) await build(server);
  byId("prompt").focus({ preventScroll: true });
}

async function build(server) {
  form = new Form(server, edited);
  address = new Address(form);
  experiment = new Experiment(server.model, address, { reporting, reuse });
  await experiment.load();
  await restore();
  for (const id of ["request", "sidebar"]) byId(id).hidden = false;
  addEventListener("popstate", reporting(restore));
}

async function restore() {
  reportUnknown(address.restore());
  await experiment.restore();
}

function reuse(run) {
  const unknown = form.fill(run.texts);
  edited();
  say(`The form has the prompt and settings of run ${run.number}`);
  reportUnknown(unknown);
}

function reportUnknown(names) {
  if (names.length) showBanner(`These settings were left out, since this server cannot take them: ${names.join(", ")}.`);
}

function edited() {
  hideNotices();
  address.formChanged();
}

async function copyCommand() {
  const { request } = form.read();
  await check(request);
  await copy(curl(request));
}

/** A function that runs `action`, and shows what goes wrong. */
function reporting(action) {
  return async (...given) => {
    clearMessages(form?.settings);
    try {
      await action(...given);
    } catch (error) {
      if (error.status === 401) askForKey();
      else showError(error, form?.settings);
    }
  };
}

function askForKey() {
  if (byId("key").value) showBanner("The server did not accept that key.");
  byId("unlock").hidden = false;
  byId("key").select();
}

function on(id, type, action) {
  byId(id).addEventListener(type, (event) => {
    event.preventDefault();
    action();
  });
}

function unlock() {
  useKey(byId("key").value);
  return connect();
}

function onKey(event) {
  if (!experiment || event.isComposing) return;
  if (event.key === "Escape") experiment.stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey || event.target.matches("#settings input"))) {
    event.preventDefault();
    if (!event.repeat) byId("request").requestSubmit(); // a key held down would leave a row of empty runs
  }
}

watchTheme(() => address?.themeChanged());
on("unlock", "submit", reporting(unlock));
on("request", "submit", reporting(() => experiment.start(form.read())));
on("stop", "click", () => experiment.stop());
on("curl", "click", reporting(copyCommand));
on("link", "click", reporting(() => copy(address.link)));
on("delete-all", "click", reporting(() => experiment.removeAll()));
document.addEventListener("keydown", onKey);
reporting(connect)();
