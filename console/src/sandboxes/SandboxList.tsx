import { Plus, SearchX } from "lucide-react";
import { useMemo } from "react";
import { useCan } from "../api";
import { Button, ButtonLink, Card, Empty, LoadMore, Page, QueryView, useSearchParams } from "../ui";
import { useSandboxActions } from "./actions";
import { CreateSandboxDialog } from "./CreateSandboxDialog";
import { Filters } from "./Filters";
import { filterFromUrl, isFiltered } from "./filter";
import { GettingStarted } from "./GettingStarted";
import { useLiveSandboxes } from "./live-list";
import { Quota } from "./Quota";
import { SandboxTable } from "./SandboxTable";

export function SandboxList() {
  const can = useCan();
  const [params, setParams] = useSearchParams();
  const filter = useMemo(() => filterFromUrl(params), [params]);
  const { query, sandboxes } = useLiveSandboxes(filter);
  const [actionsFor, actionDialog] = useSandboxActions();

  const noMatch = (
    <Empty
      icon={SearchX}
      title="No sandbox matches"
      action={<ButtonLink href="/sandboxes">Clear the filters</ButtonLink>}
    >
      Deleted sandboxes are listed only under the state Deleted.
    </Empty>
  );
  const empty = isFiltered(filter) ? noMatch : <GettingStarted />;
  // That the last filter matched nothing says nothing about the one that is loading.
  const awaited = sandboxes?.length === 0 && query.isPlaceholderData;

  const isBlank = sandboxes?.length === 0 && !awaited && !isFiltered(filter);

  return (
    <Page
      title="Sandboxes"
      actions={
        can("manage") && (
          <Button variant="primary" icon={Plus} onClick={() => setParams({ new: "1" })}>
            New sandbox
          </Button>
        )
      }
    >
      {!isBlank && can("read", "tenant") && <Quota />}
      {!isBlank && <Filters filter={filter} />}
      <Card flush>
        <QueryView
          query={{ ...query, data: awaited ? undefined : sandboxes }}
          empty={!query.hasNextPage && empty}
        >
          {(sandboxes) => <SandboxTable sandboxes={sandboxes} actionsFor={actionsFor} />}
        </QueryView>
        <LoadMore query={query} />
      </Card>
      {actionDialog}
      {params.has("new") && can("manage") && (
        <CreateSandboxDialog
          template={params.get("template")}
          snapshot={params.get("snapshot")}
          onClose={() =>
            setParams({ new: null, template: null, snapshot: null }, { replace: true })
          }
        />
      )}
    </Page>
  );
}
