import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { ChartLine } from "lucide-react";
import { useClient } from "../../api";
import { Chart } from "../../charts/Chart";
import { formatBytes, formatNumber } from "../../format";
import { Card, Empty, Grid, QueryView, Row, Segmented, Stack, useSearchParam } from "../../ui";

/** The host takes a sample this often. */
const POLL_MS = 5000;
const RANGES = [
  { value: "15m", label: "15 min", seconds: 900 },
  { value: "1h", label: "1 h", seconds: 3600 },
  { value: "all", label: "All", seconds: Infinity },
] as const;

const secondsOf = (sample: models.MetricSample) => Date.parse(sample.at) / 1000;

/** Charts of the samples that the host takes, which neither wake the sandbox nor keep it awake. */
export function Metrics({ sandbox }: { sandbox: models.Sandbox }) {
  const client = useClient();
  const [chosen, choose] = useSearchParam("range");
  const range = RANGES.find(({ value }) => value === chosen) ?? RANGES[0];
  const samples = useQuery({
    queryKey: ["sandbox", sandbox.id, "metrics"],
    queryFn: ({ signal }) => client.sandboxes.metricSeries(sandbox.id, { signal }).all(),
    refetchInterval: sandbox.state === "running" && POLL_MS,
  });
  const empty = (
    <Card>
      <Empty icon={ChartLine} title="No samples yet">
        The host measures a sandbox every few seconds while it runs.
      </Empty>
    </Card>
  );

  return (
    <Stack gap={12}>
      <Row justify="between">
        <h2>Resources</h2>
        <Segmented
          label="Time range"
          value={range.value}
          options={RANGES}
          onChange={(value) => choose(value, { replace: true })}
        />
      </Row>
      <QueryView query={samples} empty={empty}>
        {(all) => {
          // The range ends at the last sample, so a sandbox that has stopped still has charts.
          const from = Math.max(...all.map(secondsOf)) - range.seconds;
          return <Charts samples={all.filter((sample) => secondsOf(sample) >= from)} />;
        }}
      </QueryView>
    </Stack>
  );
}

function Charts({ samples }: { samples: readonly models.MetricSample[] }) {
  const times = samples.map(secondsOf);
  const values = (field: Exclude<keyof models.MetricSample, "at">) =>
    samples.map((sample) => sample[field]);
  const perSecond = (field: "sent_bytes" | "received_bytes") =>
    samples.map((sample, index) => {
      const before = samples[index - 1];
      const elapsed = before ? secondsOf(sample) - secondsOf(before) : 0;
      return before && elapsed > 0 ? Math.max(0, sample[field] - before[field]) / elapsed : 0;
    });

  return (
    <Stack>
      <Chart
        title="CPU"
        times={times}
        series={[{ label: "Used", values: values("cpu_percent") }]}
        format={(percent) => `${formatNumber(percent)}%`}
        max={100}
        height={140}
      />
      <Chart
        title="Memory"
        times={times}
        series={[
          { label: "Its own", values: values("memory_used_bytes") },
          { label: "Shared", values: values("memory_shared_bytes") },
        ]}
        format={formatBytes}
        max={Math.max(...values("memory_bytes"), ...values("memory_used_bytes"))}
        bytes
        height={140}
      />
      <Grid min={300}>
        <Chart
          title="Disk"
          times={times}
          series={[{ label: "Used", values: values("disk_used_bytes") }]}
          format={formatBytes}
          max={Math.max(...values("disk_bytes"), ...values("disk_used_bytes"))}
          bytes
          height={120}
        />
        <Chart
          title="Traffic"
          times={times}
          series={[
            { label: "In", values: perSecond("received_bytes") },
            { label: "Out", values: perSecond("sent_bytes") },
          ]}
          format={(bytes) => `${formatBytes(bytes)}/s`}
          bytes
          height={120}
        />
      </Grid>
    </Stack>
  );
}
