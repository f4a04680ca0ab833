import type { models } from "@coppice/sdk";
import { useInfiniteQuery, useQueryClient } from "@tanstack/react-query";
import { Download, FileCheck, ListFilter, RefreshCw } from "lucide-react";
import { type ReactNode, useCallback, useEffect, useMemo, useState } from "react";
import { errorMessage, useAction, useClient } from "../api";
import { saveBlob } from "../files/save";
import { formatNumber, plural, splitList } from "../format";
import {
  Button,
  Empty,
  ErrorState,
  Field,
  FormDialog,
  IconButton,
  Loading,
  Notice,
  setSearchParams,
  useSearchParams,
} from "../ui";
import { ListBox } from "../ui/ListBox";
import {
  type Comparison,
  comparisonKey,
  entryKey,
  routesOf,
  withoutImpliedFolders,
} from "./comparison";
import styles from "./DiffView.module.css";
import { escapeControls } from "./escape";
import { FileDiff } from "./FileDiff";

const PAGE_SIZE = 1000;
const ROW_HEIGHT = 28;
/** The next page is fetched when the view comes this many rows near the list's end. */
const PREFETCH_ROWS = 100;

const CHANGES: Record<string, { mark: string; tone: string } | undefined> = {
  added: { mark: "A", tone: "success" },
  modified: { mark: "M", tone: "warning" },
  removed: { mark: "D", tone: "danger" },
};

interface Filter {
  path: string | undefined;
  exclude: string[];
}

/**
 * The paths that differ between two disks, and the lines of the selected one. The selection and the
 * filter are kept in the URL. It fills its parent, and lays itself out by its own width.
 */
export function DiffView({ actions, ...comparison }: Comparison & { actions?: ReactNode }) {
  const { subject, from } = comparison;
  const [client, queries] = [useClient(), useQueryClient()];
  const [params] = useSearchParams();
  const filter = { path: params.get("under") ?? undefined, exclude: params.getAll("exclude") };
  const isFiltered = filter.path !== undefined || filter.exclude.length > 0;
  const [filtering, setFiltering] = useState(false);

  const routes = routesOf(client, subject);
  const query = useInfiniteQuery({
    queryKey: [...comparisonKey(comparison), "entries", filter],
    queryFn: ({ pageParam, signal }) =>
      routes.diff(subject.id, { from, ...filter, pageSize: PAGE_SIZE, signal }).page(pageParam),
    initialPageParam: undefined as string | undefined,
    getNextPageParam: (page) => page.next_cursor,
    // A snapshot never changes, and a sandbox is paused for each diff, so only the user repeats one.
    staleTime: Infinity,
    gcTime: subject.kind === "sandbox" ? 0 : 60_000,
  });
  const refresh = () => queries.resetQueries({ queryKey: comparisonKey(comparison) });
  const download = useAction(async () => {
    const patch = await routes.patch(subject.id, { from, ...filter });
    saveBlob(await patch.blob(), `${subject.id}.patch`);
  });

  const pages = query.data?.pages;
  const entries = useMemo(
    () => withoutImpliedFolders(pages?.flatMap((page) => page.items) ?? []),
    [pages],
  );
  const wanted = params.get("file");
  const linked = wanted === null ? undefined : entries.find((it) => entryKey(it) === wanted);
  const { hasNextPage, isFetching, isError, fetchNextPage } = query;
  const selected = wanted === null ? entries[0] : linked;
  // A link may name a path that is on a later page.
  const isSeeking = !selected && hasNextPage && !isError;

  const [lastInView, setLastInView] = useState(0);
  const onRange = useCallback((_first: number, last: number) => setLastInView(last), []);
  const needsMore = isSeeking || lastInView + PREFETCH_ROWS > entries.length;
  useEffect(() => {
    if (needsMore && hasNextPage && !isFetching && !isError) fetchNextPage();
  }, [needsMore, hasNextPage, isFetching, isError, fetchNextPage]);

  return (
    <section className={styles.diff} aria-label="Changed files">
      <header className={styles.bar}>
        <h3>Files</h3>
        <Summary entries={entries} hasMore={hasNextPage} />
        {isFiltered ? (
          <Button size="sm" icon={ListFilter} onClick={() => setFiltering(true)}>
            Filtered
          </Button>
        ) : (
          <IconButton
            size="sm"
            icon={ListFilter}
            label="Filter"
            onClick={() => setFiltering(true)}
          />
        )}
        {subject.kind === "sandbox" && (
          <IconButton size="sm" icon={RefreshCw} label="Compare again" onClick={refresh} />
        )}
        <IconButton
          size="sm"
          icon={Download}
          label="Download as a patch"
          disabled={entries.length === 0}
          busy={download.isPending}
          onClick={() => download.mutate()}
        />
        {actions}
      </header>
      {pages?.some((page) => page.may_be_behind) && (
        <div className={styles.notice}>
          <Notice tone="warning">
            A disk was saved unflushed, so it may lack its last writes.
          </Notice>
        </div>
      )}
      {pages && isError && (
        <div className={styles.notice}>
          <Notice tone="danger" actions={<Button onClick={refresh}>Start again</Button>}>
            {errorMessage(query.error)}
          </Notice>
        </div>
      )}
      {!pages && isError ? (
        <ErrorState error={query.error} retry={refresh} />
      ) : !pages || (entries.length === 0 && hasNextPage) ? (
        <Loading label="Comparing the disks…" />
      ) : entries.length === 0 ? (
        <Empty icon={FileCheck} title="No files changed">
          {isFiltered ? "Some may have changed outside the filter." : "Volumes are not compared."}
        </Empty>
      ) : (
        <div className={styles.body}>
          <div className={styles.files}>
            <ListBox
              label="Paths"
              items={entries}
              itemKey={entryKey}
              rowHeight={ROW_HEIGHT}
              selected={selected}
              onSelect={(entry, options) => setSearchParams({ file: entryKey(entry) }, options)}
              onRange={onRange}
            >
              {(entry) => <EntryRow entry={entry} />}
            </ListBox>
          </div>
          {selected ? (
            <FileDiff comparison={comparison} entry={selected} />
          ) : (
            <div className={styles.blank}>
              {isSeeking ? <Loading /> : <Empty title="The linked path is not among these" />}
            </div>
          )}
        </div>
      )}
      {filtering && <FilterDialog filter={filter} onClose={() => setFiltering(false)} />}
    </section>
  );
}

function Summary({ entries, hasMore }: { entries: models.DiffEntry[]; hasMore: boolean }) {
  const text = useMemo(() => {
    if (hasMore) return `${plural(entries.length, "path")}, and more`;
    const groups = Object.groupBy(entries, (entry) => entry.change);
    return Object.keys(CHANGES)
      .flatMap((change) =>
        groups[change] ? `${formatNumber(groups[change].length)} ${change}` : [],
      )
      .join(", ");
  }, [entries, hasMore]);
  return <span className="truncate">{text}</span>;
}

function EntryRow({ entry }: { entry: models.DiffEntry }) {
  const path = escapeControls(entry.path);
  const slash = path.lastIndexOf("/");
  const { mark = "?", tone = "neutral" } = CHANGES[entry.change] ?? {};
  return (
    <>
      <span role="img" aria-label={entry.change} className={styles.mark} data-tone={tone}>
        {mark}
      </span>
      <span className={`${styles.name} truncate`} title={path}>
        {path.slice(slash + 1)}
        {entry.kind === "folder" && "/"}
      </span>
      <span className={`${styles.folder} truncate`}>{path.slice(0, slash) || "/"}</span>
    </>
  );
}

function FilterDialog({ filter, onClose }: { filter: Filter; onClose: () => void }) {
  const [path, setPath] = useState(filter.path ?? "");
  const [exclude, setExclude] = useState(filter.exclude.join(", "));
  return (
    <FormDialog
      title="Filter the changes"
      submit="Apply"
      onSubmit={() => setSearchParams({ under: path, exclude: splitList(exclude), file: null })}
      onClose={onClose}
    >
      <Field label="Only under" hint="A downloaded patch has names relative to this directory.">
        <input
          className="mono"
          placeholder="/"
          pattern="/.*"
          title="An absolute path"
          value={path}
          onChange={({ target }) => setPath(target.value)}
        />
      </Field>
      <Field label="Leave out" hint="Patterns as in .gitignore, with commas between them.">
        <input
          className="mono"
          placeholder="node_modules, *.pyc, /var/log"
          value={exclude}
          onChange={({ target }) => setExclude(target.value)}
        />
      </Field>
    </FormDialog>
  );
}
