import { useRef } from "react";
import { useSandboxEvents, useTenant } from "../api";
import { formatMib, formatNumber } from "../format";
import { Grid, Stat } from "../ui";

const QUOTAS = [
  { field: "sandboxes", label: "Sandboxes", format: formatNumber },
  { field: "vcpus", label: "vCPUs", format: formatNumber },
  { field: "memory_mib", label: "Memory", format: formatMib },
] as const;
/** While sandboxes change, the totals are read again at most this often. */
const QUOTA_REFRESH_MS = 1000;

/** What the tenant's sandboxes take now, and its limits. */
export function Quota() {
  const { data: tenant, refetch } = useTenant();
  const due = useRef(false);
  function refreshSoon() {
    if (due.current) return;
    due.current = true;
    setTimeout(() => {
      due.current = false;
      void refetch({ cancelRefetch: false });
    }, QUOTA_REFRESH_MS);
  }
  useSandboxEvents(refreshSoon);

  return (
    <Grid min={100} gap={12}>
      {QUOTAS.map(({ field, label, format }) => {
        const [used, limit] = [tenant?.usage[field], tenant?.quota[field]];
        return (
          <Stat
            key={field}
            label={label}
            value={used === undefined ? "—" : format(used)}
            detail={limit != null && `of ${format(limit)}`}
            used={used}
            limit={limit}
          />
        );
      })}
    </Grid>
  );
}
