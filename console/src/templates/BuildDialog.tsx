import type { models } from "@coppice/sdk";
import { type ChangeEvent, useState } from "react";
import { useLocation } from "wouter";
import { useClient } from "../api";
import { splitList } from "../format";
import { useTemplates } from "../sandboxes/templates";
import {
  Checkbox,
  Field,
  FormDialog,
  fromPairs,
  Grid,
  Muted,
  type Pair,
  PairsField,
  Segmented,
  Stack,
} from "../ui";
import styles from "./BuildDialog.module.css";

const DOCKERFILE = "FROM template://base\nRUN echo hello > /etc/motd\n";

const SOURCES = [
  { value: "dockerfile", label: "Dockerfile" },
  { value: "image", label: "Image" },
  { value: "template", label: "Template" },
] as const;

const EMPTY_FORM = {
  name: "",
  dockerfile: DOCKERFILE,
  image: "",
  template: "base",
  start: "",
  port: "",
  tags: "",
  vcpus: "",
  memory: "",
  disk: "",
};

/** Starts a build of a new template, or of a new version of `template`, and opens its log. */
export function BuildDialog({ template, onClose }: { template?: string; onClose: () => void }) {
  const [client, templates] = [useClient(), useTemplates()];
  const [, navigate] = useLocation();
  const [form, setForm] = useState({ ...EMPTY_FORM, name: template ?? "" });
  const [source, setSource] = useState<(typeof SOURCES)[number]["value"]>("dockerfile");
  const [context, setContext] = useState<File>();
  const [args, setArgs] = useState<Pair[]>([]);
  const [noCache, setNoCache] = useState(false);
  const bind = (field: keyof typeof form) => ({
    value: form[field],
    onChange: ({
      target,
    }: ChangeEvent<HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement>) =>
      setForm({ ...form, [field]: target.value }),
  });
  const exists = !template && templates.some(({ name }) => name === form.name.trim());

  async function build() {
    const number = (text: string) => (text ? Number(text) : undefined);
    const request: models.BuildTemplate = {
      [source]: source === "dockerfile" ? form.dockerfile : form[source].trim(),
      start: form.start.trim() || undefined,
      ready: form.port ? { port: Number(form.port) } : undefined,
      tags: splitList(form.tags),
      vcpus: number(form.vcpus),
      memory_mib: number(form.memory),
      disk_mib: number(form.disk),
      no_cache: noCache,
    };
    if (source === "dockerfile") {
      request.args = fromPairs(args);
      if (context) request.context = [(await client.builds.putFile(uniqueName(), context)).name];
    }
    return client.builds.create(form.name.trim(), request);
  }

  return (
    <FormDialog
      title={template ? `Build a version of ${template}` : "Build a template"}
      submit="Build"
      wide
      onSubmit={build}
      onSuccess={({ id }) => {
        onClose();
        navigate(`/builds/${id}`);
      }}
      onClose={onClose}
    >
      {!template && (
        <Field
          label="Name"
          hint={exists && "A template has this name. This builds a new version of it."}
        >
          <input required maxLength={63} placeholder="web" {...bind("name")} />
        </Field>
      )}
      <div>
        <Segmented label="Build from" value={source} onChange={setSource} options={SOURCES} />
      </div>
      {source === "dockerfile" && (
        <>
          <Field label="Dockerfile" hint="Its steps can reach the public internet.">
            <textarea required rows={7} className="mono" wrap="off" {...bind("dockerfile")} />
          </Field>
          <Field
            label="Context"
            hint="Optional. A tar of the files that COPY reads, plain or compressed."
          >
            <input
              type="file"
              className={styles.file}
              onChange={({ target }) => setContext(target.files?.[0])}
            />
          </Field>
        </>
      )}
      {source === "image" && (
        <Field label="Image" hint="A public image in a registry.">
          <input required className="mono" placeholder="python:3.13-slim" {...bind("image")} />
        </Field>
      )}
      {source === "template" && (
        <Field label="Template">
          <select {...bind("template")}>
            {templates.map(({ name }) => (
              <option key={name}>{name}</option>
            ))}
          </select>
        </Field>
      )}
      <details>
        <summary>More options</summary>
        <Stack>
          <Field
            label="Start command"
            hint="Sandboxes start with it already running. By default it is the image's."
          >
            <input className="mono" placeholder="npm run dev" {...bind("start")} />
          </Field>
          <Grid min={160}>
            <Field label="Ready when this port answers">
              <input type="number" min={1} max={65535} {...bind("port")} />
            </Field>
            <Field label="Tags">
              <input placeholder="latest" {...bind("tags")} />
            </Field>
          </Grid>
          <Grid min={120}>
            <Field label="vCPUs">
              <input type="number" min={1} max={32} placeholder="Default" {...bind("vcpus")} />
            </Field>
            <Field label="Memory (MiB)">
              <input type="number" min={128} step={2} placeholder="Default" {...bind("memory")} />
            </Field>
            <Field label="Disk (MiB)">
              <input type="number" min={1024} placeholder="Default" {...bind("disk")} />
            </Field>
          </Grid>
          {source === "dockerfile" && (
            <PairsField label="Build arguments" value={args} onChange={setArgs} />
          )}
          <Checkbox
            label="Run every step again, without the cache"
            checked={noCache}
            onChange={setNoCache}
          />
          <Muted>
            For private registries, build secrets or another network policy, use{" "}
            <code>coppice template build</code>.
          </Muted>
        </Stack>
      </details>
    </FormDialog>
  );
}

/** Build files are shared by the tenant, so two uploads must never have the same name. */
function uniqueName(): string {
  return `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
}
