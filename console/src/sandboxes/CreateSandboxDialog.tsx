import type { models } from "@coppice/sdk";
import { useState } from "react";
import { useLocation } from "wouter";
import { useClient, useIdempotentPost, useTenant } from "../api";
import { displayName, splitList } from "../format";
import {
  Checkbox,
  DurationSelect,
  Field,
  FormDialog,
  fromPairs,
  Grid,
  Notice,
  type Pair,
  PairsField,
  Stack,
  toast,
} from "../ui";
import { DEFAULT_STEPS } from "./defaults";
import { useTemplates } from "./templates";

const SIZES = [
  { field: "vcpus", label: "vCPUs", min: 1, step: 1 },
  { field: "memory_mib", label: "Memory (MiB)", min: 128, step: 2 },
  { field: "disk_mib", label: "Disk (MiB)", min: 1024, step: 1 },
] as const;

function toMount({ name, value }: Pair): models.VolumeMount {
  const [, path = "", option] = /^(.*?)(?::(ro|copy))?$/.exec(value.trim()) ?? [];
  const on_branch = option === "copy" ? option : undefined;
  return { volume: name.trim(), path, read_only: option === "ro" || undefined, on_branch };
}

/** What the user leaves alone is left out of the request, so the tenant's defaults apply. */
export function CreateSandboxDialog({
  template,
  snapshot,
  onClose,
}: {
  template: string | null;
  snapshot: string | null;
  onClose: () => void;
}) {
  const client = useClient();
  const post = useIdempotentPost();
  const [, navigate] = useLocation();
  const { defaults, maxima } = useTenant().data ?? {};
  const [request, setRequest] = useState<models.CreateSandbox>(
    snapshot ? { snapshot } : { template: template ?? "base" },
  );
  const edit = (change: models.CreateSandbox) => setRequest({ ...request, ...change });
  const [hosts, setHosts] = useState("");
  const [hasTimeline, setHasTimeline] = useState(true);
  const [labels, setLabels] = useState<Pair[]>([]);
  const [env, setEnv] = useState<Pair[]>([]);
  const [mounts, setMounts] = useState<Pair[]>([]);

  const templates = useTemplates();
  const chosen = templates.find(({ name }) => name === request.template);
  const ttl = request.ttl_s === undefined ? (defaults?.ttl_s ?? maxima?.ttl_s) : request.ttl_s;

  async function create() {
    const allow = splitList(hosts);
    const whole: models.CreateSandbox = {
      ...request,
      timeline: hasTimeline ? (defaults?.timeline ?? DEFAULT_STEPS) : null,
      network: allow.length > 0 ? { allow } : undefined,
      labels: fromPairs(labels),
      env: fromPairs(env),
      volumes: mounts.filter(({ name }) => name.trim()).map(toMount),
    };
    const sandbox = await post(whole, (options) =>
      client.sandboxes.create({ ...whole, ...options }),
    );
    toast(`Created ${displayName(sandbox)}`);
    return sandbox;
  }

  return (
    <FormDialog
      title="New sandbox"
      submit="Create"
      wide
      onSubmit={create}
      onSuccess={({ id }) => navigate(`/sandboxes/${id}`, { replace: true })}
      onClose={onClose}
    >
      <Grid min={200}>
        <Field label="Name">
          <input
            placeholder="Optional"
            maxLength={63}
            value={request.name ?? ""}
            onChange={({ target }) => edit({ name: target.value.trim() || undefined })}
          />
        </Field>
        {snapshot ? (
          <Field label="Snapshot">
            <input value={snapshot} disabled />
          </Field>
        ) : (
          <Field label="Template">
            <select
              value={request.template ?? ""}
              onChange={({ target }) => edit({ template: target.value })}
            >
              {!chosen && <option>{request.template}</option>}
              {templates.map(({ name }) => (
                <option key={name}>{name}</option>
              ))}
            </select>
          </Field>
        )}
      </Grid>
      {chosen?.built_in && !chosen.built && (
        <Notice>
          The first sandbox of this template also builds it, which takes a few minutes.
        </Notice>
      )}
      {!snapshot && (
        <Grid min={90}>
          {SIZES.map(({ field, label, ...range }) => (
            <Field key={field} label={label}>
              <input
                type="number"
                {...range}
                max={maxima?.[field] ?? undefined}
                placeholder={chosen?.[field].toString()}
                onChange={({ target }) =>
                  edit({ [field]: target.value ? target.valueAsNumber : undefined })
                }
              />
            </Field>
          ))}
        </Grid>
      )}
      <Field
        label="Allowed hosts"
        hint={
          defaults?.network
            ? "These replace your tenant's default policy. Leave this empty to keep that."
            : "It can reach only these. You can allow more later."
        }
      >
        <input
          placeholder="pypi.org, *.pythonhosted.org"
          value={hosts}
          onChange={({ target }) => setHosts(target.value)}
        />
      </Field>
      <Grid min={140}>
        <Field label="Time limit">
          <DurationSelect
            never="None"
            max={maxima?.ttl_s}
            value={ttl ?? null}
            onChange={(ttl_s) => edit({ ttl_s })}
          />
        </Field>
        <Field label="At the limit">
          <select
            disabled={ttl == null}
            value={request.on_ttl ?? defaults?.on_ttl ?? "delete"}
            onChange={({ target }) => edit({ on_ttl: target.value as models.OnTtl })}
          >
            <option value="delete">Delete it</option>
            <option value="suspend">Suspend it</option>
          </select>
        </Field>
      </Grid>
      <Checkbox
        label="Keep a timeline"
        hint="Each command becomes a step that you can inspect, undo or branch from."
        checked={hasTimeline}
        onChange={setHasTimeline}
      />
      <details>
        <summary>Labels, variables and volumes</summary>
        <Stack>
          <PairsField label="Labels" value={labels} onChange={setLabels} />
          <PairsField
            label="Environment variables"
            hint="The guest can read these. Put credentials in secrets."
            value={env}
            onChange={setEnv}
          />
          <PairsField
            label="Volumes"
            hint="End a path with :ro to mount it read-only, or with :copy to give each branch its own copy."
            parts={["Volume", "Path"]}
            value={mounts}
            onChange={setMounts}
          />
        </Stack>
      </details>
    </FormDialog>
  );
}
