import { type ComponentProps, useState } from "react";
import { useLocation } from "wouter";
import { useClient, useInvalidate } from "../api";
import { Checkbox, Field, FieldGroup, FormDialog, Grid, Segmented } from "../ui";

const SOURCES = [
  { value: "empty", label: "Empty" },
  { value: "copy", label: "A copy" },
  { value: "bucket", label: "Your own bucket" },
] as const;

/** `from` makes the new volume a copy of that volume, or of `VOLUME@VERSION`. */
export function CreateVolumeDialog({ from = "", onClose }: { from?: string; onClose: () => void }) {
  const client = useClient();
  const reread = useInvalidate("volumes");
  const [, navigate] = useLocation();
  const [source, setSource] = useState<(typeof SOURCES)[number]["value"]>(from ? "copy" : "empty");
  const [form, setForm] = useState({
    name: "",
    from,
    url: "",
    endpoint: "",
    region: "",
    secret: "",
  });
  const [virtualHosted, setVirtualHosted] = useState(false);
  const input = (field: keyof typeof form, props?: ComponentProps<"input">) => (
    <input
      autoCapitalize="off"
      value={form[field]}
      onChange={({ target }) => setForm({ ...form, [field]: target.value.trim() })}
      {...props}
    />
  );

  async function create() {
    const bucket = {
      url: form.url,
      endpoint: form.endpoint || null,
      region: form.region || null,
      secret: form.secret || null,
      virtual_hosted: virtualHosted,
    };
    const content = { empty: {}, copy: { from: form.from }, bucket: { bucket } }[source];
    const volume = await client.volumes.create({ name: form.name, ...content });
    void reread();
    navigate(`/volumes/${volume.id}`);
  }

  return (
    <FormDialog title="New volume" submit="Create" onSubmit={create} onClose={onClose}>
      <Field label="Name">{input("name", { required: true })}</Field>
      <FieldGroup label="Content">
        <Segmented label="Content" value={source} onChange={setSource} options={SOURCES} />
      </FieldGroup>
      {source === "copy" && (
        <Field
          label="Copy of"
          hint="A volume, or VOLUME@VERSION. A copy is instant at any size, and counts in full against the quota."
        >
          {input("from", { required: true })}
        </Field>
      )}
      {source === "bucket" && (
        <>
          <Field label="Bucket">
            {input("url", { required: true, placeholder: "s3://bucket/prefix" })}
          </Field>
          <Grid min={160} gap={12}>
            <Field label="Endpoint">{input("endpoint", { placeholder: "Amazon's" })}</Field>
            <Field label="Region">{input("region")}</Field>
          </Grid>
          <Field
            label="Secret"
            hint="The name of the secret that holds its keys. Leave it empty for a public bucket."
          >
            {input("secret")}
          </Field>
          <Checkbox
            label="Put the bucket's name in the host name"
            checked={virtualHosted}
            onChange={setVirtualHosted}
          />
        </>
      )}
    </FormDialog>
  );
}
