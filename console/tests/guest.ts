import type { Client, models } from "@coppice/sdk";
import { expect, type Locator, type Page } from "@playwright/test";

/** Runs a script in a sandbox, and returns what it printed. It must succeed. */
export async function sh(
  client: Client,
  sandbox: models.Sandbox,
  command: string,
): Promise<string> {
  const result = await client.commands.run(sandbox.id, { command, wait_s: 120 });
  expect(result.exit_code, result.stderr).toBe(0);
  return result.stdout;
}

/** The text on the screen of a terminal, or of a command's output. */
export function screenOf(page: Page): Locator {
  return page.locator(".xterm-rows");
}

/** Types a line into the terminal, once it takes input. */
export async function typeLine(page: Page, line: string): Promise<void> {
  await expect(page.locator("[data-phase=following]")).toBeVisible();
  await page.getByRole("textbox", { name: "Terminal" }).focus();
  await page.keyboard.insertText(line);
  await page.keyboard.press("Enter");
}

/** Presses a button of the dialog that is on top, and waits for that dialog to close. */
export async function submit(page: Page, button: string): Promise<void> {
  const dialogs = page.locator("dialog[open]");
  const pressed = dialogs.last().getByRole("button", { name: button, exact: true });
  await pressed.waitFor();
  const count = await dialogs.count();
  await pressed.click();
  await expect(dialogs).toHaveCount(count - 1);
}

/** Picks an item from the menu that a button opens. */
export async function pick(page: Page, menu: string, item: string): Promise<void> {
  await page.getByRole("button", { name: menu, exact: true }).click();
  await page.getByRole("menuitem", { name: item }).click();
}
