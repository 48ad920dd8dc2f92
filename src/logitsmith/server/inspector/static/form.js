// The whole form: the prompt and the settings.

import { byId } from "./dom.js";
import { Settings } from "./settings.js";

export class Form {
  #server;

  /** `onEdit` is called after each change that the user makes. */
  constructor(server, onEdit) {
    this.#server = server;
    this.settings = new Settings(server);
    Object.assign(byId("chat"), { checked: server.chat, disabled: !server.chat });
    if (!server.chat) byId("chat").parentNode.title = "This model has no chat template, so it continues the prompt.";
    for (const id of ["request", "settings"]) byId(id).addEventListener("input", onEdit);
    byId("reset").addEventListener("click", () => {
      this.settings.fill({});
      onEdit();
    });
  }

  /**
   * `texts` restores the form. `request` is the JSON source of each field of the HTTP request. `settings` is what
   * people read and compare. Throws a BadField.
   */
  read() {
    const [system, prompt, isChat] = [byId("system").value, byId("prompt").value, byId("chat").checked];
    const messages = [...(system ? [{ role: "system", content: system }] : []), { role: "user", content: prompt }];
    const text = isChat ? { messages: JSON.stringify(messages) } : { prompt: JSON.stringify(prompt) };
    // The completions route would take a missing max_tokens as 16.
    const request = { ...text, max_tokens: "null", ...this.settings.read() };
    const chat = isChat ? { ...(system && { system: JSON.stringify(system) }), chat: "true" } : {};
    const settings = { ...chat, ...this.settings.sent() };
    return { model: this.#server.model, prompt, settings, request, texts: this.texts() };
  }

  /** All that differs from a new page, by name. The API key is no part of the form. */
  texts() {
    const given = ["prompt", "system"].map((id) => [id, byId(id).value]).filter(([, text]) => text);
    const chat = byId("chat").checked === this.#server.chat ? {} : { chat: "false" };
    return { ...Object.fromEntries(given), ...chat, ...this.settings.texts() };
  }

  /** The reverse of `texts`. Returns the names that this server's form cannot take. */
  fill({ prompt = "", system = "", chat, ...settings }) {
    byId("prompt").value = prompt;
    byId("system").value = system;
    byId("chat").checked = this.#server.chat && chat !== "false";
    return this.settings.fill(settings);
  }
}
