/** What the tests are told about the server that they run against. */

function required(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`${name} is not set. Source the env file of a running coppice dev.`);
  return value;
}

export const apiUrl = required("COPPICE_URL");
export const adminKey = required("COPPICE_API_KEY");
/** By default the gateway's own console is tested. Set this to test one that Vite serves. */
export const consoleUrl = new URL("/console/", process.env.COPPICE_TEST_CONSOLE_URL ?? apiUrl);
export const patience = Number(process.env.COPPICE_TEST_PATIENCE ?? 1);
/** The value of the label `test` on every sandbox of this run. */
export const runLabel = process.env.COPPICE_TEST_LABEL ?? `console-${process.pid}`;
export const outputDir = process.env.COPPICE_TEST_OUTPUT;
/** A full run keeps a picture of every screen. */
export const screenshotDir =
  process.env.COPPICE_TEST_SCREENSHOTS ??
  (process.env.COPPICE_TEST_FULL && outputDir && `${outputDir}/screens`);
/** An address of this machine that the server's `--open-range` lets webhooks reach. */
export const openAddress = process.env.COPPICE_TEST_OPEN_ADDRESS ?? "127.0.0.1";
