// Copying text, also where the browser offers no clipboard: it has one only over HTTPS and on localhost.

import { byId } from "./dom.js";
import { say } from "./messages.js";

export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    say("Copied");
  } catch {
    Object.assign(byId("copied"), { value: text, hidden: false }).select();
    say(document.execCommand("copy") ? "Copied" : "Copy the selected text");
  }
}
