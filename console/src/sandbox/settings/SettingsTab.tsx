import type { models } from "@coppice/sdk";
import { Pencil } from "lucide-react";
import { type ComponentType, useState } from "react";
import { useCan } from "../../api";
import { formatDuration, formatMib, plural } from "../../format";
import { Button, Card, Facts, Grid, Labels, Muted, Stack, Time } from "../../ui";
import { RestartDialog } from "../RestartDialog";
import { GeneralDialog, VariablesDialog } from "./GeneralDialogs";
import { LifetimeDialog, RecoveryDialog } from "./LifetimeDialogs";
import type { SettingsDialogProps } from "./update";

const durationOr = (seconds: number | null | undefined, otherwise: string) =>
  seconds ? formatDuration(seconds) : otherwise;

export default function SettingsTab({ sandbox }: { sandbox: models.Sandbox }) {
  const editable = useCan()("manage") && sandbox.state !== "deleted";
  const [open, setOpen] = useState<{ Dialog: ComponentType<SettingsDialogProps> }>();
  const edit = (what: string, Dialog: ComponentType<SettingsDialogProps>) =>
    editable && (
      <Button
        size="sm"
        icon={Pencil}
        aria-label={`Edit ${what}`}
        onClick={() => setOpen({ Dialog })}
      >
        Edit
      </Button>
    );
  const variables = Object.keys(sandbox.env);
  const stopped = ["suspended", "failed"].includes(sandbox.state);

  return (
    <Grid min={400}>
      <Stack>
        <Card title="Lifetime" actions={edit("the lifetime", LifetimeDialog)}>
          <Facts
            items={[
              ["Time limit", durationOr(sandbox.ttl_s, "None")],
              sandbox.expires_at && [
                sandbox.on_ttl === "suspend" ? "Auto-suspend" : "Auto-delete",
                <Time key="at" at={sandbox.expires_at} />,
              ],
              ["Suspend when idle for", durationOr(sandbox.idle_suspend_s, "Never")],
              ["Wake on a request", sandbox.auto_resume ? "Yes" : "No"],
              ["Delete when suspended for", durationOr(sandbox.retain_s, "Never")],
            ]}
          />
        </Card>
        <Card title="History and recovery" actions={edit("history and recovery", RecoveryDialog)}>
          <Facts
            items={[
              [
                "Timeline",
                sandbox.timeline ? `The last ${plural(sandbox.timeline, "step")}` : "Off",
              ],
              ["Checkpoint changes within", durationOr(sandbox.checkpoint_s, "Never")],
              ["Fail over to another worker", sandbox.failover ? "Yes" : "No"],
              ["Keep history after a delete", durationOr(sandbox.history_s, "No")],
            ]}
          />
        </Card>
      </Stack>
      <Stack>
        <Card title="Name and labels" actions={edit("the name and labels", GeneralDialog)}>
          <Facts
            items={[
              ["Name", sandbox.name ?? "None"],
              [
                "Labels",
                Object.keys(sandbox.labels).length > 0 ? (
                  <Labels key="labels" labels={sandbox.labels} />
                ) : (
                  "None"
                ),
              ],
            ]}
          />
        </Card>
        <Card title="Environment variables" actions={edit("the variables", VariablesDialog)}>
          {variables.length > 0 ? (
            <code>{variables.join(", ")}</code>
          ) : (
            <Muted>It has none of its own.</Muted>
          )}
        </Card>
        <Card
          title="Size"
          description={editable && !stopped && "Suspend the sandbox to change its size."}
          actions={stopped && edit("the size", RestartDialog)}
        >
          <Facts
            items={[
              ["vCPUs", sandbox.vcpus],
              ["Memory", formatMib(sandbox.memory_mib)],
              ["Disk", formatMib(sandbox.disk_mib)],
            ]}
          />
        </Card>
      </Stack>
      {open && <open.Dialog sandbox={sandbox} onClose={() => setOpen(undefined)} />}
    </Grid>
  );
}
