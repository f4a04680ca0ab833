/** Finds the cluster by the same rules as the command line. */

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { ConfigError } from "../errors.ts";
import type { Credentials } from "../platform.ts";

const DEFAULT_DATA_DIR = "/var/lib/coppice";

export function findCredentials(given: Partial<Credentials>, env = process.env): Credentials {
  const url = given.url ?? (env.COPPICE_URL || undefined);
  const apiKey = given.apiKey === undefined ? env.COPPICE_API_KEY || undefined : given.apiKey;
  if (url === undefined) {
    const local = readEnvFile(join(env.COPPICE_DATA_DIR || DEFAULT_DATA_DIR, "env"));
    return { url: local.url, apiKey: apiKey === undefined ? local.apiKey : apiKey };
  }
  // The local key must never travel to an address that something else chose.
  if (apiKey === undefined) {
    throw new ConfigError("a URL is set and no key is; set COPPICE_API_KEY, or pass `apiKey`");
  }
  return { url, apiKey };
}

function readEnvFile(path: string): Credentials {
  let text: string;
  try {
    text = readFileSync(path, "utf8");
  } catch (cause) {
    const problem =
      (cause as NodeJS.ErrnoException).code === "ENOENT"
        ? `found no running Coppice (${path} does not exist); start one with \`coppice dev\``
        : `cannot read ${path}; run as the user of \`coppice dev\``;
    throw new ConfigError(`${problem}, or set COPPICE_URL and COPPICE_API_KEY`, { cause });
  }
  // As in a shell, the last assignment wins.
  const lines = text.split("\n").reverse();
  const variable = (name: string) => {
    const pattern = new RegExp(`^\\s*(?:export\\s+)?${name}=(["']?)(.*?)\\1\\s*$`);
    const value = lines.find((line) => pattern.test(line))?.match(pattern)?.[2];
    if (!value)
      throw new ConfigError(`${path} has no ${name}; start \`coppice dev\` to rewrite it`);
    return value;
  };
  return { url: variable("COPPICE_URL"), apiKey: variable("COPPICE_API_KEY") };
}
