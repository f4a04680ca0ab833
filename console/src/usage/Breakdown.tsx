import type { models } from "@coppice/sdk";
import { useMemo } from "react";
import { Link } from "wouter";
import { formatBytes } from "../format";
import {
  Card,
  type Column,
  Empty,
  Loading,
  Muted,
  QueryView,
  Table,
  useDebounced,
  useSearchParam,
} from "../ui";
import styles from "./Breakdown.module.css";
import { type Figure, type Period, sum } from "./periods";
import { formatAmount, gibHours, useUsage, vcpuHours } from "./report";

const GROUPINGS = {
  template: "Template",
  sandbox: "Sandbox",
  key: "Key",
  label: "Label",
  tenant: "Tenant",
};
type Grouping = keyof typeof GROUPINGS;

interface Props {
  period: Period;
  tenant: string | undefined;
  /** Whether the usage is that of every tenant. */
  allTenants: boolean;
}

/** A period's usage by template, sandbox, key, label or tenant, with the largest first. */
export function Breakdown({ period, tenant, allTenants }: Props) {
  const [by, setBy] = useSearchParam("by");
  const [label, setLabel] = useSearchParam("label");
  const choices = (Object.keys(GROUPINGS) as Grouping[]).filter(
    (it) => it !== "tenant" || allTenants,
  );
  const grouping = choices.find((it) => it === by) ?? "template";
  const labelName = useDebounced(label, 400);

  const actions = (
    <>
      <select aria-label="Group by" value={grouping} onChange={({ target }) => setBy(target.value)}>
        {choices.map((value) => (
          <option key={value} value={value}>
            By {value}
          </option>
        ))}
      </select>
      {grouping === "label" && (
        <input
          aria-label="The label's name"
          placeholder="customer"
          defaultValue={label ?? ""}
          onChange={({ target }) => setLabel(target.value, { replace: true })}
        />
      )}
    </>
  );
  return (
    <Card title="Breakdown" actions={actions} flush>
      {grouping === "label" && !labelName ? (
        <Empty title="Name a label">Usage is then summed for each of that label's values.</Empty>
      ) : (
        <Groups
          key={grouping}
          period={period}
          tenant={tenant}
          grouping={grouping}
          by={grouping === "label" ? `label:${labelName}` : grouping}
        />
      )}
    </Card>
  );
}

function Groups(props: Omit<Props, "allTenants"> & { grouping: Grouping; by: string }) {
  const query = useUsage(props.period, props.by, props.tenant);
  // The API sorts groups by name, so the largest are known only once every page is here.
  if (query.isPending)
    return <Loading label="Adding up every group. With very many, this takes a while…" />;
  return (
    <QueryView query={query}>
      {({ report }) => <GroupTable items={report.items} grouping={props.grouping} />}
    </QueryView>
  );
}

function GroupTable({ items, grouping }: { items: models.UsageItem[]; grouping: Grouping }) {
  const { rows, total, hasTenants } = useMemo(
    () => ({
      rows: items.toSorted((a, b) => b.vcpu_s - a.vcpu_s),
      total: sum(items, "vcpu_s"),
      hasTenants: items.some(({ tenant }) => tenant !== items[0]?.tenant),
    }),
    [items],
  );
  const figure = (header: string, name: Figure, format: (value: number) => string) =>
    ({
      header,
      width: "7rem",
      align: "end",
      optional: name !== "vcpu_s",
      cell: (item) => format(item[name]),
    }) satisfies Column<models.UsageItem>;
  const hours = (seconds: number) => formatAmount(vcpuHours(seconds));

  return (
    <Table
      label="Breakdown"
      rows={rows}
      rowKey={({ tenant, group }) => JSON.stringify([tenant, group])}
      columns={[
        {
          header: GROUPINGS[grouping],
          cell: ({ group }) => <GroupName name={group} grouping={grouping} />,
        },
        hasTenants &&
          grouping !== "tenant" && {
            header: "Tenant",
            width: "7rem",
            optional: true,
            cell: (it) => it.tenant,
          },
        {
          header: "Share",
          width: "8rem",
          optional: true,
          cell: ({ vcpu_s }) => <Share part={total && vcpu_s / total} />,
        },
        figure("vCPU-hours", "vcpu_s", hours),
        figure("CPU used", "cpu_used_s", hours),
        figure("GiB-hours", "memory_mib_s", (value) => formatAmount(gibHours(value))),
        figure("Egress", "egress_bytes", formatBytes),
        figure("Uploaded", "uploaded_bytes", formatBytes),
      ]}
    />
  );
}

function GroupName({ name, grouping }: { name: string | null | undefined; grouping: Grouping }) {
  if (name == null) return <Muted>No {grouping}</Muted>;
  if (grouping === "key") return <code>{name}</code>;
  if (grouping !== "sandbox") return name;
  return (
    <Link className="mono" href={`/sandboxes/${name}`}>
      {name}
    </Link>
  );
}

function Share({ part }: { part: number }) {
  return (
    <span className={styles.share}>
      <span>
        <span style={{ width: `${part * 100}%` }} />
      </span>
      {Math.round(part * 100)}%
    </span>
  );
}
