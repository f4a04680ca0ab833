import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Hammer, Plus, Tag, Trash2, X } from "lucide-react";
import { useState } from "react";
import { useLocation } from "wouter";
import { useCan, useClient, useInvalidate, useSession } from "../api";
import {
  Button,
  ButtonLink,
  Card,
  CodeBlock,
  Empty,
  Field,
  FormDialog,
  Menu,
  menuColumn,
  Notice,
  Page,
  QueryView,
  RowLink,
  Table,
  Time,
  useConfirm,
  useSearchParam,
} from "../ui";
import { BuildDialog } from "./BuildDialog";
import { useDeleteTemplate } from "./delete";
import {
  BuildBadge,
  describeDuration,
  describeSize,
  newSandboxHref,
  referenceTo,
  Tags,
  TemplateBadge,
} from "./labels";
import { pollInterval } from "./polling";

export function TemplatePage({ name }: { name: string }) {
  const [client, can] = [useClient(), useCan()];
  const query = useQuery({
    queryKey: ["template", name],
    queryFn: ({ signal }) => client.templates.get(name, { signal }),
    refetchInterval: ({ state }) => pollInterval(state.data?.progress),
  });
  const template = query.data;
  return (
    <Page
      title={name}
      crumbs={[{ label: "Templates", href: "/templates" }]}
      badge={template && <TemplateBadge template={template} />}
      description={template && describeSize(template)}
      actions={template && can("manage") && <Actions template={template} />}
    >
      <QueryView query={query}>
        {(template) => (
          <>
            {template.progress && <Notice title="Building">{template.progress}</Notice>}
            {template.built_in ? (
              <Notice>
                This template is built in, so it has no versions. To add to it, begin a Dockerfile
                with <code>FROM template://{name}</code>.
              </Notice>
            ) : (
              can("read", "tenant") && <Versions template={template} />
            )}
            <Card title="From the command line">
              <CodeBlock
                code={`coppice create --template ${referenceTo(template)}`}
                label="the command"
              />
            </Card>
          </>
        )}
      </QueryView>
    </Page>
  );
}

function Actions({ template }: { template: models.Template }) {
  const { name, built, built_in } = template;
  const [, navigate] = useLocation();
  const { key } = useSession();
  const canChange = useCan()("manage", "tenant") && !built_in;
  const [building, setBuilding] = useSearchParam("build");
  const remove = useDeleteTemplate(() => navigate("/templates"));
  return (
    <>
      {canChange && (
        <Button icon={Hammer} onClick={() => setBuilding("1", { replace: true })}>
          Build a version
        </Button>
      )}
      {!key.sandbox && (built || built_in) && (
        <ButtonLink variant="primary" icon={Plus} href={newSandboxHref(referenceTo(template))}>
          New sandbox
        </ButtonLink>
      )}
      <Menu
        label="More actions"
        items={[
          canChange && {
            label: "Delete",
            icon: Trash2,
            danger: true,
            onSelect: () => remove(name),
          },
        ]}
      />
      {canChange && building && (
        <BuildDialog template={name} onClose={() => setBuilding(null, { replace: true })} />
      )}
    </>
  );
}

function Versions({ template }: { template: models.Template }) {
  const { name } = template;
  const [, navigate] = useLocation();
  const [client, confirm, reload] = [useClient(), useConfirm(), useInvalidate("template", name)];
  const canChange = useCan()("manage", "tenant");
  const [tagging, setTagging] = useState<string>();
  const query = useQuery({
    queryKey: ["template", name, "builds"],
    queryFn: ({ signal }) => client.builds.list(name, { signal }).all(),
    refetchInterval: ({ state }) => pollInterval(state.data?.some((it) => it.state === "building")),
  });

  const untag = (tag: string) =>
    confirm({
      title: `Remove the tag ${tag}?`,
      body: `No more sandboxes can be made from ${name}:${tag}. A version with no tag is deleted once there are 10 newer ones like it.`,
      submit: "Remove",
      run: () => client.templates.deleteTag(name, tag).then(reload),
    });
  const actions = ({ id, state, tags }: models.Build) =>
    state === "ready"
      ? [
          {
            label: "New sandbox from it",
            icon: Plus,
            onSelect: () => navigate(newSandboxHref(`${name}@${id}`)),
          },
          { label: "Add a tag", icon: Tag, onSelect: () => setTagging(id) },
          ...tags.map((tag) => ({
            label: `Remove the tag ${tag}`,
            icon: X,
            danger: true,
            onSelect: () => untag(tag),
          })),
        ]
      : [];

  return (
    <Card title="Versions" description="Each build that succeeds is a version." flush>
      <QueryView query={query} empty={<Empty icon={Hammer} title="No builds are on record" />}>
        {(builds) => (
          <Table
            label="Versions"
            rows={builds}
            rowKey={({ id }) => id}
            columns={[
              {
                header: "Build",
                cell: ({ id }) => (
                  <RowLink href={`/builds/${id}`}>
                    <span className="mono">{id}</span>
                  </RowLink>
                ),
              },
              { header: "Status", width: "6.5rem", cell: (build) => <BuildBadge build={build} /> },
              { header: "Tags", cell: ({ tags }) => <Tags tags={tags} /> },
              {
                header: "Started",
                width: "8rem",
                optional: true,
                cell: ({ created_at }) => <Time at={created_at} />,
              },
              {
                header: "Took",
                width: "7rem",
                align: "end",
                optional: true,
                cell: describeDuration,
              },
              canChange && menuColumn<models.Build>(({ id }) => id, actions),
            ]}
          />
        )}
      </QueryView>
      {tagging && (
        <TagDialog template={template} build={tagging} onClose={() => setTagging(undefined)} />
      )}
    </Card>
  );
}

function TagDialog(props: { template: models.Template; build: string; onClose: () => void }) {
  const { template, build, onClose } = props;
  const [client, reload] = [useClient(), useInvalidate("template", template.name)];
  const [tag, setTag] = useState("");
  const holder = new Map(Object.entries(template.tags ?? {})).get(tag);
  const moves = holder !== undefined && holder !== build;
  return (
    <FormDialog
      title="Add a tag"
      submit={moves ? "Move the tag" : "Add"}
      onSubmit={() => client.templates.setTag(template.name, tag, { target: build }).then(reload)}
      onClose={onClose}
    >
      <Field label="Tag" hint="To roll back to this version, give it the tag latest.">
        <input required value={tag} onChange={({ target }) => setTag(target.value.trim())} />
      </Field>
      {moves && (
        <Notice tone="warning">
          The version <code>{holder}</code> loses this tag. New sandboxes and warm pools follow it
          to this one.
        </Notice>
      )}
    </FormDialog>
  );
}
