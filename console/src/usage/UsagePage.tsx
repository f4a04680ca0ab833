import type { models } from "@coppice/sdk";
import { ChartColumn } from "lucide-react";
import { useCan } from "../api";
import { Chart } from "../charts/Chart";
import { formatBytes } from "../format";
import { TenantSelect } from "../keys/TenantSelect";
import { Card, Empty, Grid, Page, QueryView, Stat, useSearchParam } from "../ui";
import { Breakdown } from "./Breakdown";
import { type Figure, overTime, PERIODS, type Period, sum } from "./periods";
import { formatAmount, gibHours, useUsage, vcpuHours } from "./report";

export function UsagePage() {
  const isAdmin = useCan()("admin");
  const [range, setRange] = useSearchParam("range");
  const [tenant, setTenant] = useSearchParam("tenant");
  const chosen = PERIODS.find(({ value }) => value === range) ?? PERIODS[2];
  const period = chosen.at(Date.now());
  const query = useUsage(period, period.by, tenant ?? undefined);

  const actions = (
    <>
      {isAdmin && <TenantSelect all="All tenants" value={tenant} onChange={setTenant} />}
      <select
        aria-label="Period"
        value={chosen.value}
        onChange={({ target }) => setRange(target.value)}
      >
        {PERIODS.map(({ value, label }) => (
          <option key={value} value={value}>
            {label}
          </option>
        ))}
      </select>
    </>
  );
  return (
    <Page
      title="Usage"
      description="What sandboxes have reserved and used. Times are in UTC."
      actions={actions}
    >
      <QueryView query={query}>
        {({ period: shown, report }) => (
          <>
            <Totals report={report} />
            {report.items.length > 0 ? (
              <>
                <Charts period={shown} report={report} />
                <Breakdown
                  period={period}
                  tenant={tenant ?? undefined}
                  allTenants={isAdmin && !tenant}
                />
              </>
            ) : (
              <Card>
                <Empty icon={ChartColumn} title="Nothing was used in this period">
                  Usage is counted from the moment that a sandbox starts.
                </Empty>
              </Card>
            )}
          </>
        )}
      </QueryView>
    </Page>
  );
}

function Totals({ report: { items, stored } }: { report: models.UsageReport }) {
  const total = (figure: Figure) => sum(items, figure);
  const storedBytes = stored.reduce((all, { stored_bytes }) => all + stored_bytes, 0);
  return (
    <Grid min={150}>
      <Stat label="vCPU reserved" value={formatAmount(vcpuHours(total("vcpu_s")))} detail="hours" />
      <Stat
        label="Memory reserved"
        value={formatAmount(gibHours(total("memory_mib_s")))}
        detail="GiB-hours"
      />
      <Stat label="Egress" value={formatBytes(total("egress_bytes"))} />
      <Stat
        label="Stored now"
        value={stored.length > 0 ? formatBytes(storedBytes) : "—"}
        detail={stored.length === 0 && "not measured yet"}
      />
    </Grid>
  );
}

function Charts({ period, report }: { period: Period; report: models.UsageReport }) {
  const { times, valuesOf } = overTime(period, report, Date.now());
  const series = (label: string, figure: Figure, convert = (value: number) => value) => ({
    label,
    values: valuesOf(figure).map((value) => value && convert(value)),
  });
  const common = { times, kind: "bars", utc: true, height: 160 } as const;
  return (
    <Grid min={400}>
      <Chart
        {...common}
        title="vCPU-hours"
        series={[series("Reserved", "vcpu_s", vcpuHours), series("Used", "cpu_used_s", vcpuHours)]}
        format={formatAmount}
      />
      <Chart
        {...common}
        title="Memory, in GiB-hours"
        series={[series("Reserved", "memory_mib_s", gibHours)]}
        format={formatAmount}
      />
      <Chart
        {...common}
        title="Egress"
        series={[series("Sent", "egress_bytes")]}
        format={formatBytes}
        bytes
      />
      <Chart
        {...common}
        title="Uploads to the bucket"
        series={[series("Uploaded", "uploaded_bytes")]}
        format={formatBytes}
        bytes
      />
    </Grid>
  );
}
