import { formatDuration, plural } from "../../format";
import { Checkbox, DurationSelect, Field, FormDialog, Grid, Notice } from "../../ui";
import { type SettingsDialogProps, usePatch } from "./update";

const MAX_STEPS = 1000;

export function LifetimeDialog({ sandbox, onClose }: SettingsDialogProps) {
  const { patch, set, save } = usePatch(sandbox);
  const { ttl_s, on_ttl, idle_suspend_s, auto_resume, retain_s } = { ...sandbox, ...patch };
  const restarts = patch.ttl_s !== undefined;
  return (
    <FormDialog title="Lifetime" submit="Save" onSubmit={() => save()} onClose={onClose}>
      <Grid min={160} gap={12}>
        <Field label="Time limit">
          <DurationSelect never="None" value={ttl_s ?? null} onChange={(ttl_s) => set({ ttl_s })} />
        </Field>
        <Field label="When it runs out">
          <select
            disabled={!ttl_s}
            value={on_ttl ?? "delete"}
            onChange={({ target }) =>
              set({ on_ttl: target.value === "suspend" ? "suspend" : "delete" })
            }
          >
            <option value="delete">Delete the sandbox</option>
            <option value="suspend">Suspend the sandbox</option>
          </select>
        </Field>
      </Grid>
      {ttl_s && (
        <Checkbox
          label={`Count the ${formatDuration(ttl_s)} from now`}
          checked={restarts}
          disabled={ttl_s !== sandbox.ttl_s}
          onChange={(restart) => set({ ttl_s: restart ? ttl_s : undefined })}
        />
      )}
      <Field
        label="Suspend when idle for"
        hint="It is idle while no command runs and no request is open."
      >
        <DurationSelect
          value={idle_suspend_s ?? null}
          onChange={(idle_suspend_s) => set({ idle_suspend_s })}
        />
      </Field>
      <Checkbox
        label="Wake on a request"
        hint="This applies when a timer suspended it."
        checked={!!auto_resume}
        onChange={(auto_resume) => set({ auto_resume })}
      />
      <Field label="Delete when suspended for">
        <DurationSelect value={retain_s ?? null} onChange={(retain_s) => set({ retain_s })} />
      </Field>
      {patch.retain_s && sandbox.state === "suspended" && (
        <Notice tone="warning">
          If it has already been suspended for that long, it is deleted at once, with its files and
          memory.
        </Notice>
      )}
    </FormDialog>
  );
}

export function RecoveryDialog({ sandbox, onClose }: SettingsDialogProps) {
  const { patch, set, save } = usePatch(sandbox);
  const { timeline, checkpoint_s, failover, history_s } = { ...sandbox, ...patch };
  const dropsSteps = (timeline ?? 0) < (sandbox.timeline ?? 0);
  return (
    <FormDialog
      title="History and recovery"
      submit="Save"
      danger={dropsSteps}
      onSubmit={() => save()}
      onClose={onClose}
    >
      <Field
        label="Steps to keep in the timeline"
        hint="Each command is a step that you can undo. Leave this empty for no timeline."
      >
        <input
          type="number"
          min={1}
          max={MAX_STEPS}
          placeholder="Off"
          value={timeline ?? ""}
          onChange={({ target }) => set({ timeline: target.value ? Number(target.value) : null })}
        />
      </Field>
      {dropsSteps && (
        <Notice tone="warning">
          {timeline ? `All but the last ${plural(timeline, "step")}` : "All its steps"} are lost,
          with their snapshots.
        </Notice>
      )}
      <Field
        label="Checkpoint changes within"
        hint="If its worker is lost, the sandbox goes back to its last checkpoint."
      >
        <DurationSelect
          value={checkpoint_s ?? null}
          onChange={(checkpoint_s) =>
            set(checkpoint_s ? { checkpoint_s } : { checkpoint_s, failover: false })
          }
        />
      </Field>
      <Checkbox
        label="Fail over to another worker"
        hint="If its worker stops answering, its last checkpoint is restored elsewhere."
        checked={!!failover}
        disabled={!checkpoint_s}
        onChange={(failover) => set({ failover })}
      />
      <Field
        label="Keep history after a delete"
        hint="Its commands, steps and last disk stay readable for this long."
      >
        <DurationSelect
          never="No"
          value={history_s ?? null}
          onChange={(history_s) => set({ history_s })}
        />
      </Field>
    </FormDialog>
  );
}
