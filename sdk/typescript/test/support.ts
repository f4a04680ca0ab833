import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { TestContext } from "node:test";

/** The SDK's entry point, for the programs that tests start. */
export const SDK = new URL("../src/node/index.ts", import.meta.url).href;

export function temporaryDirectory(t: TestContext): string {
  const path = mkdtempSync(join(tmpdir(), "coppice-test-"));
  t.after(() => rmSync(path, { recursive: true, maxRetries: 10 }));
  return path;
}

/** Returns a function that gives the same whole numbers below its bound in every run. */
export function seededRandom(seed: number): (bound: number) => number {
  let state = seed;
  return (bound) => {
    state = (state * 48271) % 0x7fffffff;
    return state % bound;
  };
}

/** A promise, and the function that resolves it. */
export function latch(): [Promise<void>, () => void] {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return [opened, open];
}
