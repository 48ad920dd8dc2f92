// The address and the browser's history. The form is in the address's fragment, which no server is sent.
//
// Each run has a history entry of its own. The first edit after a run starts a new entry, so Back finds the run with
// the form that made it. An entry's state is { shown, isDraft }: the ids of the runs on view, and whether edits may
// overwrite the entry.

import { throttled } from "./dom.js";
import { recall, remember } from "./store.js";
import { chooseTheme, chosenTheme } from "./theme.js";

const WRITE_MILLISECONDS = 350; // browsers ignore a page that writes its history more than 100 times in 30 seconds

export class Address {
  #form;
  #isReloading = performance.getEntriesByType("navigation")[0]?.type === "reload";
  #writeSoon = throttled(() => this.#write({ isDraft: true }, !history.state?.isDraft), WRITE_MILLISECONDS);

  constructor(form) {
    this.#form = form;
    // A reload fetches the address as it was, which may lack the last keys typed. The tab's own storage has them.
    addEventListener("pagehide", () => remember("form", this.#fragment(), "sessionStorage"));
  }

  /** Fills the form from the address, or a bare address from the last visit. Returns the names that it cannot take. */
  restore() {
    this.#writeSoon.cancel();
    const isNew = !history.state;
    const beforeReload = this.#isReloading && !isNew && recall("form", "sessionStorage");
    this.#isReloading = false;
    const fragment = beforeReload || location.hash.slice(1) || (isNew && recall("form")) || "";
    const { theme, ...texts } = Object.fromEntries(new URLSearchParams(fragment));
    if (isNew) chooseTheme(theme);
    const unknown = this.#form.fill(texts);
    this.#write({ isDraft: true, ...history.state }, false);
    return unknown;
  }

  get shown() {
    return history.state?.shown ?? [];
  }

  get link() {
    return new URL(`#${this.#fragment()}`, location.href).href;
  }

  formChanged() {
    this.#writeSoon();
  }

  themeChanged() {
    this.#write({}, false);
  }

  /** A run has begun from the form as it stands. */
  runStarted(shown) {
    this.#writeSoon.cancel();
    this.#write({ shown, isDraft: false }, !history.state?.isDraft);
  }

  runRefused() {
    this.#write({ isDraft: true }, false);
  }

  viewChanged(shown) {
    this.#writeSoon.flush();
    this.#write({ shown }, false);
  }

  #fragment() {
    const theme = chosenTheme();
    return new URLSearchParams({ ...this.#form.texts(), ...(theme && { theme }) }).toString();
  }

  #write(changes, isNewEntry) {
    const state = { ...history.state, ...changes };
    remember("form", new URLSearchParams(this.#form.texts()).toString());
    if (isNewEntry) history.pushState(state, "", this.link);
    else history.replaceState(state, "", this.link);
  }
}
