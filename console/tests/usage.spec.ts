import { expect, review, test } from "./fixtures";

test("usage is drawn over time, and summed by a label", async ({
  page,
  client,
  create,
  unique,
}) => {
  const label = unique("customer");
  const sandbox = await create({ labels: { [label]: "<b>acme</b>" }, vcpus: 1 });
  await page.goto("usage?range=24h");
  const chart = page.getByRole("slider", { name: "vCPU-hours over time" });
  await expect(chart).toHaveAttribute("aria-valuenow", "23");
  await chart.press("Home");
  await expect(chart).toHaveAttribute("aria-valuetext", /:00 UTC, Reserved [\d.,<]+, Used/);
  await expect(chart).toHaveAttribute("aria-valuenow", "0");
  await chart.blur();
  await expect(page.getByRole("cell", { name: "base", exact: true }).first()).toBeVisible();
  await review(page, "usage");

  // Once the sandbox is deleted its figures stand still, so the page and the API can be compared.
  await client.sandboxes.delete(sandbox.id);
  await page.getByLabel("Period").selectOption("Last 30 days");
  await page.getByLabel("Group by").selectOption("By label");
  await page.getByLabel("The label's name").fill(label);
  const from = sandbox.created_at;
  const { items } = await client.usage.get({ from, by: `label:${label}` });
  const hours = (items.find(({ group }) => group)?.vcpu_s ?? Number.NaN) / 3600;
  const row = page.getByRole("row").filter({ hasText: "<b>acme</b>" });
  await expect(row).toContainText(hours < 0.001 ? "<0.001" : `${Number(hours.toPrecision(3))}`);
  await row.scrollIntoViewIfNeeded();
  await review(page, "usage-breakdown");

  await page.goto("usage?range=last-month");
  await expect(page.getByText("Nothing was used in this period")).toBeVisible();
});
