/** What every test of the console starts from: a signed-in page, the SDK, and real sandboxes. */

import { randomBytes } from "node:crypto";
import { Client, type models } from "@coppice/sdk";
import { type BrowserContext, test as base, expect, type Page } from "@playwright/test";
import { adminKey, apiUrl, consoleUrl, patience, runLabel } from "./environment";

export { review } from "./review";
export { expect };

interface Fixtures {
  /** The URLs on other origins that the page may request. By default there are none. */
  otherOrigins: RegExp | undefined;
  /** Script errors, policy violations and requests elsewhere. Any that remain fail the test. */
  problems: string[];
  /** Makes a sandbox, which is deleted after the test with all its branches. */
  create: (request?: models.CreateSandbox) => Promise<models.Sandbox>;
  /** The labels of this test's sandboxes. Any other sandbox that has them is deleted too. */
  labels: Record<string, string>;
  unique: (prefix: string) => string;
  /** Opens a page in a browser profile of its own, signed in with a key, or not at all. */
  openAs: (secret: string | null) => Promise<Page>;
}

interface WorkerFixtures {
  client: Client;
  /** One sandbox for all tests. Leave it running. */
  shared: models.Sandbox;
}

export function unique(prefix: string): string {
  return `${prefix}-${randomBytes(3).toString("hex")}`;
}

function signedIn(secret: string | null) {
  const localStorage = secret === null ? [] : [{ name: "coppice.key", value: secret }];
  return { cookies: [], origins: [{ origin: consoleUrl.origin, localStorage }] };
}

function recordProblems(context: BrowserContext, problems: string[], otherOrigins?: RegExp) {
  context.on("weberror", (error) => problems.push(`script error: ${error.error().stack}`));
  context.on("console", (message) => {
    if (/Content.Security.Policy/i.test(message.text())) problems.push(message.text());
  });
  context.on("request", (request) => {
    const url = request.url();
    if (url.includes(adminKey)) problems.push(`the key is in the URL ${url}`);
    if (url.startsWith("data:") || new URL(url).origin === consoleUrl.origin) return;
    if (!otherOrigins?.test(url)) problems.push(`request to another origin: ${url}`);
  });
}

export const test = base.extend<Fixtures, WorkerFixtures>({
  otherOrigins: [undefined, { option: true }],
  storageState: signedIn(adminKey),

  client: [
    // biome-ignore lint/correctness/noEmptyPattern: Playwright reads the pattern.
    ({}, use) => use(new Client({ url: apiUrl, apiKey: adminKey })),
    { scope: "worker" },
  ],

  shared: [
    async ({ client }, use) => {
      const request = { name: unique("shared"), memory_mib: 256, labels: { test: runLabel } };
      const sandbox = await client.sandboxes.create({ ...request, ttl_s: 3600 });
      await use(sandbox);
      await client.sandboxes.delete(sandbox.id);
    },
    { scope: "worker", timeout: 120_000 * patience },
  ],

  problems: [
    async ({ context, otherOrigins }, use) => {
      const problems: string[] = [];
      recordProblems(context, problems, otherOrigins);
      await use(problems);
      expect(problems).toEqual([]);
    },
    { auto: true },
  ],

  async labels({ client }, use) {
    const labels = { test: runLabel, case: randomBytes(3).toString("hex") };
    await use(labels);
    await client.sandboxes.deleteMany({ labels: { case: labels.case } });
  },

  create: ({ client, labels }, use) =>
    use((request = {}) =>
      client.sandboxes.create({
        ...(request.snapshot ? {} : { memory_mib: 256 }),
        ttl_s: 3600,
        ...request,
        labels: { ...request.labels, ...labels },
      }),
    ),

  // biome-ignore lint/correctness/noEmptyPattern: Playwright reads the pattern.
  unique: ({}, use) => use(unique),

  async openAs({ browser, problems, otherOrigins }, use) {
    const contexts: BrowserContext[] = [];
    await use(async (secret) => {
      const context = await browser.newContext({ storageState: signedIn(secret) });
      contexts.push(context);
      recordProblems(context, problems, otherOrigins);
      return context.newPage();
    });
    await Promise.all(contexts.map((context) => context.close()));
  },
});
