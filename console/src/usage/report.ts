import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { useClient } from "../api";
import type { Period } from "./periods";

/** Usage in a period, summed `by` one of the API's groupings. With no tenant, an admin gets all. */
export function useUsage(period: Period, by: string, tenant: string | undefined) {
  const client = useClient();
  const [from, to] = [period.from, period.to].map((ms) => new Date(ms).toISOString());
  return useQuery({
    queryKey: ["usage", { from, to, by, tenant }],
    async queryFn({ signal }) {
      return { period, by, report: await client.usage.get({ from, to, by, tenant, signal }) };
    },
    placeholderData: keepPreviousData,
    staleTime: 60_000,
  });
}

const amounts = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const wholes = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** Keeps three digits of a small amount, and every whole digit of a large one. */
export function formatAmount(value: number): string {
  if (value > 0 && value < 0.001) return "<0.001";
  return (value < 1000 ? amounts : wholes).format(value);
}

export const vcpuHours = (seconds: number) => seconds / 3600;
export const gibHours = (mibSeconds: number) => mibSeconds / 1024 / 3600;
