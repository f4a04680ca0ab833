import AxeBuilder from "@axe-core/playwright";
import { expect, type Page } from "@playwright/test";
import { screenshotDir } from "./environment";

const DESKTOP = { width: 1280, height: 800 };
const PHONE = { width: 390, height: 844 };

/** These two cover both widths and both themes. Screenshots are taken of all four. */
const APPEARANCES = [
  [PHONE, "dark"],
  ...(screenshotDir
    ? ([
        [PHONE, "light"],
        [DESKTOP, "dark"],
      ] as const)
    : []),
  [DESKTOP, "light"],
] as const;

/** Checks that axe finds nothing serious in what the page shows, and that it fits the window. */
export async function review(page: Page, name: string): Promise<void> {
  const viewport = page.viewportSize() ?? DESKTOP;
  for (const [size, colorScheme] of APPEARANCES) {
    const title = `${name}-${size.width}-${colorScheme}`;
    await page.setViewportSize(size);
    await page.emulateMedia({ colorScheme, reducedMotion: "reduce" });
    await expect(page.locator("html")).toHaveAttribute("data-theme", colorScheme);

    // What a preview's frame shows is the guest's page, and not ours to check.
    const axe = new AxeBuilder({ page }).setLegacyMode();
    const { violations } = await axe
      .options({ iframes: false, resultTypes: ["violations"] })
      .analyze();
    if (screenshotDir) await page.screenshot({ path: `${screenshotDir}/${title}.png` });
    const serious = violations
      .filter(({ impact }) => impact === "serious" || impact === "critical")
      .flatMap(({ id, nodes }) =>
        nodes.map((node) => `${id}: ${node.html}\n${node.failureSummary}`),
      );
    expect.soft(serious, `axe's findings in ${title}`).toEqual([]);

    const width = await page.evaluate(() => document.documentElement.scrollWidth);
    expect.soft(width, `the width of ${title}`).toBeLessThanOrEqual(size.width);
  }
  await page.setViewportSize(viewport);
}
