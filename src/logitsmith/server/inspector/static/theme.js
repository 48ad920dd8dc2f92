// Light or dark. The page follows the system until the user, or a link, chooses.

import { byId } from "./dom.js";
import { recall, remember } from "./store.js";

const systemDark = matchMedia("(prefers-color-scheme: dark)");
let chosen = recall("theme");

export const chosenTheme = () => chosen;

export function chooseTheme(theme) {
  if (theme !== "dark" && theme !== "light") return;
  chosen = theme;
  remember("theme", theme);
  show();
}

export function watchTheme(onChoice) {
  systemDark.addEventListener("change", show);
  byId("theme").addEventListener("click", () => {
    chooseTheme(isDark() ? "light" : "dark");
    onChoice();
  });
  show();
}

const isDark = () => (chosen ? chosen === "dark" : systemDark.matches);

function show() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  byId("theme").setAttribute("aria-pressed", isDark());
}
