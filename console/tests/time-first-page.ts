/**
 * The browser's half of the benchmark `fleet/console`. For each line `URL KEY` on stdin, it opens
 * that gateway's console with an empty cache, and prints the milliseconds until it lists sandboxes.
 */

import { createInterface } from "node:readline";
import { chromium } from "@playwright/test";

const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
for await (const line of createInterface({ input: process.stdin })) {
  const [url = "", key = ""] = line.split(" ");
  const { origin } = new URL(url);
  const localStorage = [{ name: "coppice.key", value: key }];
  const context = await browser.newContext({
    storageState: { cookies: [], origins: [{ origin, localStorage }] },
  });
  const page = await context.newPage();
  await page.goto(`${origin}/console/`, { waitUntil: "commit" });
  const listed = await page.waitForFunction(
    () => document.querySelector("tbody a[href*='/sandboxes/']") && performance.now(),
  );
  console.log(String(await listed.jsonValue()));
  await context.close();
}
await browser.close();
