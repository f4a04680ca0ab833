import type { StreamParser } from "@codemirror/language";

type Loader = () => Promise<StreamParser<unknown>>;

const clike = () => import("@codemirror/legacy-modes/mode/clike");
const javascript = () => import("@codemirror/legacy-modes/mode/javascript");

/** Each language, after the extensions that its files have. A parser is fetched when it is needed. */
const LANGUAGES: Record<string, Loader> = {
  "c h cc cpp hpp": async () => (await clike()).cpp,
  css: async () => (await import("@codemirror/legacy-modes/mode/css")).css,
  dockerfile: async () => (await import("@codemirror/legacy-modes/mode/dockerfile")).dockerFile,
  go: async () => (await import("@codemirror/legacy-modes/mode/go")).go,
  "html svg xml": async () => (await import("@codemirror/legacy-modes/mode/xml")).html,
  java: async () => (await clike()).java,
  "js cjs mjs jsx": async () => (await javascript()).javascript,
  "json jsonl ipynb": async () => (await javascript()).json,
  "py pyi": async () => (await import("@codemirror/legacy-modes/mode/python")).python,
  rb: async () => (await import("@codemirror/legacy-modes/mode/ruby")).ruby,
  rs: async () => (await import("@codemirror/legacy-modes/mode/rust")).rust,
  "sh bash bashrc profile": async () => (await import("@codemirror/legacy-modes/mode/shell")).shell,
  toml: async () => (await import("@codemirror/legacy-modes/mode/toml")).toml,
  "ts mts tsx": async () => (await javascript()).typescript,
  "yaml yml": async () => (await import("@codemirror/legacy-modes/mode/yaml")).yaml,
};

export async function loadLanguage(extension: string): Promise<StreamParser<unknown> | undefined> {
  const known = Object.entries(LANGUAGES).find(([names]) => names.split(" ").includes(extension));
  return known?.[1]();
}
