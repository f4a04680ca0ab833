import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Eraser, Hammer, Plus, Trash2 } from "lucide-react";
import { useLocation } from "wouter";
import { useCan, useClient, useSession } from "../api";
import {
  Button,
  Card,
  Menu,
  Muted,
  menuColumn,
  Page,
  QueryView,
  RowLink,
  Table,
  toast,
  useConfirm,
  useSearchParam,
} from "../ui";
import { BuildDialog } from "./BuildDialog";
import { useDeleteTemplate } from "./delete";
import { describeSize, newSandboxHref, referenceTo, Tags, TemplateBadge } from "./labels";
import { pollInterval } from "./polling";

export function TemplateList() {
  const [client, confirm] = [useClient(), useConfirm()];
  const canBuild = useCan()("manage", "tenant");
  const [building, setBuilding] = useSearchParam("build");
  const query = useQuery({
    queryKey: ["templates"],
    queryFn: ({ signal }) => client.templates.list({ signal }).all(),
    refetchInterval: ({ state }) => pollInterval(state.data?.some((it) => it.progress)),
  });

  const clearCache = () =>
    confirm({
      title: "Clear the build cache?",
      body: "The results of earlier builds' steps and all uploaded build files are dropped, so the next builds run every step. No template changes.",
      submit: "Clear",
      run: () => client.builds.clearCache().then(() => toast("Cleared the build cache")),
    });
  const actions = canBuild && (
    <>
      <Button variant="primary" icon={Hammer} onClick={() => setBuilding("1", { replace: true })}>
        Build a template
      </Button>
      <Menu
        label="More actions"
        items={[
          { label: "Clear the build cache", icon: Eraser, danger: true, onSelect: clearCache },
        ]}
      />
    </>
  );

  return (
    <Page
      title="Templates"
      description="What sandboxes start from: your tools installed, and your server already running."
      actions={actions}
    >
      <Card flush>
        <QueryView query={query}>
          {(templates) => <TemplateTable templates={templates} />}
        </QueryView>
      </Card>
      {canBuild && building && <BuildDialog onClose={() => setBuilding(null, { replace: true })} />}
    </Page>
  );
}

function TemplateTable({ templates }: { templates: models.Template[] }) {
  const [, navigate] = useLocation();
  const [{ key }, can, remove] = [useSession(), useCan(), useDeleteTemplate()];
  return (
    <Table
      label="Templates"
      rows={templates}
      rowKey={({ name }) => name}
      columns={[
        {
          header: "Name",
          cell: ({ name }) => <RowLink href={`/templates/${name}`}>{name}</RowLink>,
        },
        {
          header: "Status",
          width: "10rem",
          cell: (template) => <TemplateBadge template={template} />,
        },
        {
          header: "Tags",
          optional: true,
          cell: ({ built_in, tags = {} }) =>
            built_in ? <Muted>Built in</Muted> : <Tags tags={Object.keys(tags)} />,
        },
        { header: "Default size", optional: true, cell: describeSize },
        can("manage") &&
          menuColumn<models.Template>(
            ({ name }) => name,
            (template) => [
              !key.sandbox &&
                (template.built || template.built_in === true) && {
                  label: "New sandbox from it",
                  icon: Plus,
                  onSelect: () => navigate(newSandboxHref(referenceTo(template))),
                },
              can("manage", "tenant") &&
                !template.built_in && {
                  label: "Delete",
                  icon: Trash2,
                  danger: true,
                  onSelect: () => remove(template.name),
                },
            ],
          ),
      ]}
    />
  );
}
