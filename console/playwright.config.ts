import { defineConfig } from "@playwright/test";
import { consoleUrl, outputDir, patience } from "./tests/environment";

export default defineConfig({
  testDir: "tests",
  // Playwright empties this directory, so each run has its own.
  outputDir: outputDir
    ? `${outputDir}/${process.env.COPPICE_TEST_LABEL ?? "console"}`
    : "test-results",
  // The tests share one server, and one sandbox where they can.
  workers: 1,
  forbidOnly: true,
  reporter: "list",
  timeout: 120_000 * patience,
  expect: { timeout: 30_000 * patience },
  use: {
    baseURL: consoleUrl.href,
    viewport: { width: 1280, height: 800 },
    actionTimeout: 30_000 * patience,
    screenshot: "only-on-failure",
    launchOptions: { executablePath: "/usr/bin/chromium" },
  },
});
