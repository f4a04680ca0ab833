import { Box } from "lucide-react";
import { type KeyboardEvent, useId, useState } from "react";
import { useLocation } from "wouter";
import { errorMessage, useClient, usePages } from "../api";
import { displayName } from "../format";
import { Dialog, Muted, SearchInput, StateBadge, useDebounced } from "../ui";
import styles from "./GoToDialog.module.css";
import { useSections } from "./sections";

const MAX_RESULTS = 6;

/** Finds a sandbox or a section by typing, from anywhere in the console. */
export function GoToDialog({ onClose }: { onClose: () => void }) {
  const client = useClient();
  const [, navigate] = useLocation();
  const listId = useId();
  const [text, setText] = useState("");
  const [activeHref, setActiveHref] = useState<string>();

  const wanted = text.trim().toLowerCase();
  const search = useDebounced(wanted, 120);
  const found = usePages(["go-to", search], (cursor, signal) =>
    client.sandboxes
      .list({ search: search || undefined, newest_first: true, pageSize: MAX_RESULTS, signal })
      .page(cursor),
  );
  // Enter must not open what an earlier text found.
  const sandboxes = search === wanted ? found.data : undefined;
  const results = [
    ...useSections()
      .filter(({ label }) => wanted && label.toLowerCase().includes(wanted))
      .map((section) => ({ ...section, state: undefined })),
    ...(sandboxes ?? []).map((sandbox) => ({
      href: `/sandboxes/${sandbox.id}`,
      label: displayName(sandbox),
      icon: Box,
      state: sandbox.state,
    })),
  ];
  const active = Math.max(
    results.findIndex(({ href }) => href === activeHref),
    0,
  );

  function open(href: string) {
    onClose();
    navigate(href);
  }

  function onKeyDown(event: KeyboardEvent) {
    const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
    const target = step === undefined ? undefined : results.at((active + step) % results.length);
    if (!target) return;
    event.preventDefault();
    if (event.key === "Enter") open(target.href);
    else setActiveHref(target.href);
  }

  return (
    <Dialog title="Go to" onClose={onClose}>
      <SearchInput
        label="A sandbox or a page"
        role="combobox"
        aria-controls={listId}
        aria-expanded={results.length > 0}
        aria-activedescendant={results.length > 0 ? `${listId}-${active}` : undefined}
        value={text}
        onChange={setText}
        onKeyDown={onKeyDown}
      />
      <div id={listId} role="listbox" aria-label="Results" hidden={results.length === 0}>
        {results.map(({ href, label, icon: Icon, state }, index) => (
          <button
            key={href}
            id={`${listId}-${index}`}
            type="button"
            role="option"
            aria-selected={index === active}
            tabIndex={-1}
            className={styles.result}
            onClick={() => open(href)}
            onPointerMove={() => setActiveHref(href)}
          >
            <Icon size={16} />
            <span className="truncate">{label}</span>
            {state && <StateBadge state={state} />}
          </button>
        ))}
      </div>
      {results.length === 0 && (
        <Muted>
          {found.error ? errorMessage(found.error) : sandboxes ? "Nothing matches." : "Searching…"}
        </Muted>
      )}
    </Dialog>
  );
}
