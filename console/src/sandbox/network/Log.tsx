import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Globe } from "lucide-react";
import { type MouseEvent, type ReactNode, useEffect, useRef, useState } from "react";
import { useAction, useClient } from "../../api";
import { escapeControls } from "../../diff/escape";
import { capitalize, formatNumber } from "../../format";
import {
  Badge,
  Button,
  Card,
  Empty,
  Muted,
  QueryView,
  Segmented,
  Table,
  Time,
  type Tone,
  useConfirm,
  useSearchParam,
} from "../../ui";
import { useChangePolicy } from "./change";
import styles from "./Network.module.css";
import { hasRule, ruleToAllow, withRule } from "./rules";

const POLL_MS = 3000;
const TONES: Record<string, Tone> = { allowed: "success", refused: "danger", failed: "warning" };
const FILTERS = ["all", "refused", "failed", "allowed"].map((value) => ({
  value,
  label: capitalize(value),
}));

const destinationOf = ({ host, port }: models.NetworkRecord) =>
  escapeControls(port ? `${host}:${port}` : host);
const keyOf = (record: models.NetworkRecord) =>
  [record.first_at, record.protocol, destinationOf(record), record.outcome, record.detail].join(
    " ",
  );

export function Log({ sandbox, editable }: { sandbox: models.Sandbox; editable: boolean }) {
  const client = useClient();
  const [outcome, setOutcome] = useSearchParam("outcome");
  const log = useQuery({
    queryKey: ["sandbox", sandbox.id, "network log"],
    queryFn: ({ signal }) => client.sandboxes.networkLog(sandbox.id, { signal }).all(),
    // A repeat does not move its row, so that a button stays where the user is about to click.
    select: (records) =>
      records
        .filter((record) => !outcome || record.outcome === outcome)
        .sort((a, b) => Date.parse(b.first_at) - Date.parse(a.first_at)),
    refetchInterval: sandbox.state === "running" && POLL_MS,
  });
  const filter = (
    <Segmented
      label="Outcome"
      value={outcome ?? "all"}
      options={FILTERS}
      onChange={(value) => setOutcome(value === "all" ? null : value, { replace: true })}
    />
  );
  const empty = (
    <Empty icon={Globe} title={outcome ? "Nothing has this outcome" : "No traffic yet"}>
      Each name that the sandbox looks up, and each host that it connects to, appears here.
    </Empty>
  );

  return (
    <Card
      title="Log"
      description="New rows wait while the pointer is over the table."
      actions={filter}
      flush
    >
      <QueryView query={log} empty={empty}>
        {(latest) => (
          <HoldUnderPointer key={outcome} value={latest}>
            {(records) => (
              <Table
                label="Network log"
                rows={records}
                rowKey={keyOf}
                columns={[
                  {
                    header: "Outcome",
                    width: "6.25rem",
                    cell: ({ outcome }) => (
                      <Badge tone={TONES[outcome]}>{capitalize(outcome)}</Badge>
                    ),
                  },
                  {
                    header: "Host",
                    cell: (record) => (
                      <code className={styles.host} title={destinationOf(record)}>
                        <bdi>{destinationOf(record)}</bdi>
                      </code>
                    ),
                  },
                  {
                    header: "Kind",
                    width: "4.5rem",
                    optional: true,
                    cell: ({ protocol }) =>
                      protocol === "dns" ? "Lookup" : protocol.toUpperCase(),
                  },
                  {
                    header: "Rule or reason",
                    optional: true,
                    cell: ({ detail }) => (
                      <span title={escapeControls(detail)}>
                        <Muted>{escapeControls(detail).replaceAll("`", "")}</Muted>
                      </span>
                    ),
                  },
                  {
                    header: "Times",
                    width: "4rem",
                    align: "end",
                    optional: true,
                    cell: ({ count }) => formatNumber(count),
                  },
                  {
                    header: "Last",
                    width: "6.5rem",
                    align: "end",
                    optional: true,
                    cell: ({ last_at }) => <Time at={last_at} />,
                  },
                  editable && {
                    header: "Actions",
                    width: "5rem",
                    align: "end",
                    hideHeader: true,
                    cell: (record) => <Allow sandbox={sandbox} record={record} />,
                  },
                ]}
              />
            )}
          </HoldUnderPointer>
        )}
      </QueryView>
    </Card>
  );
}

/** Holds a value back while the pointer is here, so that a click never hits a row that has moved. */
function HoldUnderPointer<T>({ value, children }: { value: T; children: (shown: T) => ReactNode }) {
  const area = useRef<HTMLDivElement>(null);
  const [shown, setShown] = useState(value);
  useEffect(() => {
    if (!area.current?.matches(":hover")) setShown(value);
  }, [value]);
  return (
    <div ref={area} onPointerLeave={() => setShown(value)}>
      {children(shown)}
    </div>
  );
}

function Allow({ sandbox, record }: { sandbox: models.Sandbox; record: models.NetworkRecord }) {
  const changePolicy = useChangePolicy(sandbox);
  const confirm = useConfirm();
  const remedy = ruleToAllow(record);
  const allow = useAction(
    async () => remedy && changePolicy((policy) => withRule(policy, remedy.list, remedy.rule)),
    { success: `Allowed ${remedy?.rule}` },
  );
  if (!remedy) return null;
  if (hasRule(sandbox.network, remedy.list, remedy.rule)) return <Muted>Added</Muted>;

  // A finger does not hover, so the rows may have moved just before it landed.
  const onClick = ({ nativeEvent }: MouseEvent) =>
    (nativeEvent as PointerEvent).pointerType === "touch"
      ? confirm({
          title: `Allow ${remedy.rule}?`,
          body: "The sandbox can then reach this host.",
          submit: "Allow",
          danger: false,
          run: () => allow.mutate(),
        })
      : allow.mutate();
  return (
    <Button
      size="sm"
      aria-label={`Allow ${remedy.rule}`}
      title={`Allow ${remedy.rule}`}
      busy={allow.isPending}
      onClick={onClick}
    >
      Allow
    </Button>
  );
}
