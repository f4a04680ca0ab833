import { posix } from "node:path";
import type { PathFilter } from "./tar-pack.ts";

interface Rule {
  /** It matches a path, and everything below that. */
  pattern: RegExp;
  isException: boolean;
  /** The pattern's text before its first wildcard. */
  fixedStart: string;
}

/** What a `.dockerignore` leaves out. The last pattern that matches a path decides. */
export function parseDockerignore(text: string): PathFilter {
  const lines = text.replace(/^\ufeff/, "").split("\n");
  const rules = lines.filter((line) => !line.startsWith("#")).flatMap(parseRule);
  return {
    excludes: (path) => rules.findLast((rule) => rule.pattern.test(path))?.isException === false,
    mayIncludeInside: (directory) =>
      rules.some(
        ({ isException, fixedStart }) =>
          isException &&
          (fixedStart.startsWith(`${directory}/`) || `${directory}/`.startsWith(fixedStart)),
      ),
  };
}

function parseRule(line: string): Rule[] {
  const isException = line.trim().startsWith("!");
  const text = line.trim().replace(/^!\s*/, "");
  const glob = posix.resolve("/", text).slice(1);
  if (glob === "") return [];
  const pattern = new RegExp(`^${glob.replace(GLOB_TOKEN, translate)}(?:/|$)`, "su");
  return [{ pattern, isException, fixedStart: glob.replace(/[*?[\\].*/s, "") }];
}

const GLOB_TOKEN = /\*\*+\/?|\[(?:\\.|[^\]\\])+\]|\\?./gsu;

/** Only `**` matches a slash. */
function translate(token: string): string {
  if (token.startsWith("**")) return token.endsWith("/") ? "(?:.*/)?" : ".*";
  if (token === "*") return "[^/]*";
  if (token === "?") return "[^/]";
  if (token.length > 1 && token.startsWith("[")) {
    const [, negation, members = ""] = token.match(/^\[([!^]?)(.*)\]$/su) ?? [];
    const ranges = members.replace(/\\?./gsu, (member) =>
      member === "-" ? member : literal(member),
    );
    return negation ? `[^/${ranges}]` : `[${ranges}]`;
  }
  return literal(token);
}

/** Spells one character, which may be escaped, so that it is special nowhere in a pattern. */
function literal(token: string): string {
  const codePoint = token.codePointAt(token.length > 1 && token.startsWith("\\") ? 1 : 0) ?? 0;
  return `\\u{${codePoint.toString(16)}}`;
}
