import type { Client } from "@coppice/sdk";
import { KeyRound, Pencil } from "lucide-react";
import { useState } from "react";
import {
  Button,
  ButtonLink,
  Card,
  Facts,
  FormDialog,
  Grid,
  Muted,
  Page,
  QueryView,
  Stack,
  toast,
  withQuery,
} from "../ui";
import { LimitFields, type LimitValues } from "./LimitFields";
import { HELD, type Limit, MAXIMA, QUOTA } from "./limits";
import { useClusterChange, useClusterQuery } from "./queries";
import { ShareStat } from "./Share";

export function TenantPage({ name }: { name: string }) {
  const query = useClusterQuery(["tenants", name], (client, options) =>
    client.cluster.tenants.get(name, options),
  );
  return (
    <Page
      title={name}
      crumbs={[{ label: "Tenants", href: "/cluster/tenants" }]}
      actions={
        <ButtonLink icon={KeyRound} href={withQuery("/keys", { tenant: name })}>
          Manage keys
        </ButtonLink>
      }
    >
      <QueryView query={query}>
        {({ usage, quota, maxima = {}, checkpoint_s }) => (
          <Stack>
            <Grid min={160}>
              {HELD.map(({ name: held, label, format }) => (
                <ShareStat
                  key={held}
                  label={label}
                  used={usage[held] ?? 0}
                  limit={quota[held]}
                  format={format}
                />
              ))}
            </Grid>
            <Grid min={340}>
              <LimitsCard
                title="Quota"
                description="The most that the tenant may hold in all."
                caution="If you lower a limit below what the tenant uses, it keeps what it has."
                limits={QUOTA}
                values={quota}
                // The call also replaces `checkpoint_s`, for which absent and null differ.
                save={(client, values) =>
                  client.cluster.tenants.set(
                    name,
                    checkpoint_s === undefined ? values : { ...values, checkpoint_s },
                  )
                }
              />
              <LimitsCard
                title="Maxima"
                description="The most that any one sandbox may have."
                caution="A new time also applies to the sandboxes that exist, counted from now. They are suspended when their time to live ends, and deleted when their time suspended does."
                limits={MAXIMA}
                values={maxima}
                save={(client, values) => client.cluster.tenants.setMaxima(name, values)}
              />
            </Grid>
          </Stack>
        )}
      </QueryView>
    </Page>
  );
}

function LimitsCard<Name extends string>({
  title,
  description,
  caution,
  limits,
  values,
  save,
}: {
  title: string;
  description: string;
  /** What a change does to the sandboxes that exist. */
  caution: string;
  limits: readonly Limit<Name>[];
  values: LimitValues<Name>;
  save: (client: Client, values: LimitValues<Name>) => Promise<unknown>;
}) {
  const change = useClusterChange();
  const [draft, setDraft] = useState<LimitValues<Name>>();
  const edit = `Edit ${title.toLowerCase()}`;
  return (
    <Card
      title={title}
      description={description}
      actions={
        <Button size="sm" icon={Pencil} onClick={() => setDraft(values)}>
          {edit}
        </Button>
      }
    >
      <Facts
        items={limits.map(({ name, label, format }) => {
          const value = values[name];
          return [label, value == null ? <Muted key={name}>No limit</Muted> : format(value)];
        })}
      />
      {draft && (
        <FormDialog
          title={edit}
          submit="Save"
          onSubmit={async () => {
            await change((client) => save(client, draft));
            toast("Saved");
          }}
          onClose={() => setDraft(undefined)}
        >
          <p>{caution}</p>
          <LimitFields limits={limits} values={draft} onChange={setDraft} />
        </FormDialog>
      )}
    </Card>
  );
}
