import { X } from "lucide-react";
import { useEffect, useState } from "react";
import { capitalize } from "../format";
import { Button, SearchInput, setSearchParams } from "../ui";
import { labelTexts, type SandboxFilter, STATES } from "./filter";
import styles from "./SandboxList.module.css";
import { useTemplates } from "./templates";

const TYPING_MS = 200;

/** The list's filter, which is kept in the URL. */
export function Filters({ filter }: { filter: SandboxFilter }) {
  const templates = new Set([filter.template, ...useTemplates().map(({ name }) => name)]);
  const labels = labelTexts(filter.labels);

  // What is typed reaches the URL after a pause, and until then it is shown in place of the URL's.
  const [typed, setTyped] = useState<string>();
  useEffect(() => {
    if (typed === undefined) return;
    const timer = setTimeout(() => setSearchParams({ q: typed }, { replace: true }), TYPING_MS);
    return () => clearTimeout(timer);
  }, [typed]);

  function settle() {
    if (typed !== undefined) setSearchParams({ q: typed }, { replace: true });
    setTyped(undefined);
  }

  /** Turns a search for `name=value` into a filter on exactly that label. */
  function pinLabel() {
    const text = (typed ?? filter.search).trim();
    if (!/^[^=]+=/.test(text)) return;
    setTyped(undefined);
    setSearchParams({ q: null, label: [...labels, text] });
  }

  return (
    <search className={styles.filters}>
      <SearchInput
        label="Search sandboxes"
        placeholder="Search by name, id or label=value"
        value={typed ?? filter.search}
        onChange={setTyped}
        onBlur={settle}
        onKeyDown={({ key }) => key === "Enter" && pinLabel()}
      />
      <select
        aria-label="State"
        value={filter.state}
        onChange={({ target }) => setSearchParams({ state: target.value })}
      >
        <option value="">Any state</option>
        {STATES.map((state) => (
          <option key={state} value={state}>
            {capitalize(state)}
          </option>
        ))}
      </select>
      <select
        aria-label="Filter by template"
        value={filter.template}
        onChange={({ target }) => setSearchParams({ of: target.value })}
      >
        <option value="">Any template</option>
        {[...templates].map((name) => name && <option key={name}>{name}</option>)}
      </select>
      {labels.map((label) => (
        <Button
          key={label}
          aria-label={`Remove the filter ${label}`}
          onClick={() => setSearchParams({ label: labels.filter((other) => other !== label) })}
        >
          <span className="truncate">{label}</span>
          <X size={14} />
        </Button>
      ))}
    </search>
  );
}
