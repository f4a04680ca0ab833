/** What the tests against a real cluster share. `docs/development.md` lists their variables. */

import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";
import { type CreateOptions, Sandbox } from "../../src/node/index.ts";

export const labels = { test: process.env.COPPICE_TEST_LABEL ?? `typescript-${process.pid}` };

export const create = (options: CreateOptions = {}): Promise<Sandbox> =>
  Sandbox.create({
    memory_mib: 256,
    ttl_s: 900,
    ...options,
    labels: { ...labels, ...options.labels },
  });

/** A name that no other test has. */
export const unique = (name: string): string => `${name}-${crypto.randomUUID().slice(0, 8)}`;

export async function until(what: string, holds: () => Promise<unknown>): Promise<void> {
  const deadline = Date.now() + 60_000 * Number(process.env.COPPICE_TEST_PATIENCE ?? 1);
  while (!(await holds())) {
    assert.ok(Date.now() < deadline, `gave up waiting until ${what}`);
    await setTimeout(100);
  }
}

/** Reads a stream up to the first item that passes the test. */
export async function find<T>(items: AsyncIterable<T>, passes: (item: T) => unknown): Promise<T> {
  for await (const item of items) if (passes(item)) return item;
  assert.fail("the stream ended first");
}
