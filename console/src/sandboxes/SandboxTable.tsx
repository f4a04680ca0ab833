import type { models } from "@coppice/sdk";
import { GitCompareArrows, X } from "lucide-react";
import { displayName, formatMib, formatNumber } from "../format";
import {
  Button,
  ButtonLink,
  IconButton,
  Labels,
  Muted,
  menuColumn,
  RowLink,
  StateBadge,
  Table,
  Time,
} from "../ui";
import type { SandboxAction } from "./actions";
import styles from "./SandboxList.module.css";
import { useSelection } from "./selection";

type ActionsFor = (sandboxes: readonly models.Sandbox[]) => SandboxAction[];

export function SandboxTable({
  sandboxes,
  actionsFor,
}: {
  sandboxes: models.Sandbox[];
  actionsFor: ActionsFor;
}) {
  const selection = useSelection(sandboxes);
  const { selected } = selection;
  const all = selected.length === sandboxes.length;

  return (
    <>
      {selected.length > 0 && (
        <SelectionBar selected={selected} actionsFor={actionsFor} onClear={selection.clear} />
      )}
      <Table
        label="Sandboxes"
        rows={sandboxes}
        rowKey={({ id }) => id}
        isSelected={selection.has}
        columns={[
          {
            header: "Selected",
            hideHeader: true,
            width: "40px",
            headerControl: (
              <input
                type="checkbox"
                aria-label="Select all that are listed"
                checked={all}
                ref={(input) => {
                  if (input) input.indeterminate = selected.length > 0 && !all;
                }}
                onChange={all ? selection.clear : selection.selectAll}
              />
            ),
            cell: (sandbox) => (
              <label className={styles.tick}>
                <input
                  type="checkbox"
                  aria-label={`Select ${displayName(sandbox)}`}
                  checked={selection.has(sandbox)}
                  onChange={({ nativeEvent }) =>
                    selection.toggle(sandbox, (nativeEvent as MouseEvent).shiftKey)
                  }
                />
              </label>
            ),
          },
          {
            header: "Name",
            cell: ({ id, name }) => (
              <RowLink href={`/sandboxes/${id}`}>{name || <code>{id}</code>}</RowLink>
            ),
          },
          { header: "State", width: "7.5rem", cell: ({ state }) => <StateBadge state={state} /> },
          { header: "Template", width: "11%", optional: true, cell: ({ template }) => template },
          {
            header: "Labels",
            width: "22%",
            optional: true,
            cell: ({ labels }) => <Labels labels={labels} max={2} />,
          },
          {
            header: "Size",
            width: "8.5rem",
            optional: true,
            cell: ({ vcpus, memory_mib }) => (
              <Muted>
                {vcpus} vCPU · {formatMib(memory_mib)}
              </Muted>
            ),
          },
          {
            header: "Created",
            width: "6rem",
            optional: true,
            cell: ({ created_at }) => (
              <Muted>
                <Time at={created_at} />
              </Muted>
            ),
          },
          menuColumn<models.Sandbox>(displayName, (sandbox) => actionsFor([sandbox])),
        ]}
      />
    </>
  );
}

function SelectionBar({
  selected,
  actionsFor,
  onClear,
}: {
  selected: models.Sandbox[];
  actionsFor: ActionsFor;
  onClear: () => void;
}) {
  const [newer, older] = selected;
  return (
    <section className={styles.selection} aria-label="Selected sandboxes">
      <strong role="status">{formatNumber(selected.length)} selected</strong>
      <div>
        {actionsFor(selected).map(({ label, icon, busy, count, onSelect }) => (
          <Button key={label} size="sm" icon={icon} busy={busy} onClick={onSelect}>
            {label}
            {count < selected.length && !busy && ` ${formatNumber(count)}`}
          </Button>
        ))}
        {newer && older && selected.length === 2 && (
          <ButtonLink
            size="sm"
            icon={GitCompareArrows}
            href={`/sandboxes/${newer.id}/changes?from=${older.id}`}
          >
            Compare
          </ButtonLink>
        )}
      </div>
      <IconButton size="sm" icon={X} label="Clear the selection" onClick={onClear} />
    </section>
  );
}
