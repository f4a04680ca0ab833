/** Light and dark. The console follows the system until the user chooses. */

import { Store, useStore } from "./store";

export type Theme = "light" | "dark";

const STORAGE_KEY = "coppice.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = (): Theme => (systemIsDark.matches ? "dark" : "light");
const current = new Store(systemTheme());

function apply(): void {
  const chosen = localStorage.getItem(STORAGE_KEY);
  const theme = chosen === "light" || chosen === "dark" ? chosen : systemTheme();
  document.documentElement.dataset.theme = theme;
  current.set(theme);
}

/** Applies the theme, now and whenever the system or another tab changes it. */
export function followTheme(): void {
  apply();
  systemIsDark.addEventListener("change", apply);
  addEventListener("storage", apply);
}

/** Choosing the system's own theme goes back to following the system. */
export function setTheme(theme: Theme): void {
  if (theme === systemTheme()) localStorage.removeItem(STORAGE_KEY);
  else localStorage.setItem(STORAGE_KEY, theme);
  apply();
}

export function useTheme(): Theme {
  return useStore(current);
}

/** Returns a token's colour in the current theme as `rgb(…)`, for what is drawn without CSS. */
export function resolveColor(token: string): string {
  const probe = document.body.appendChild(document.createElement("span"));
  probe.style.color = `var(${token})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}
