import { Plus, Search, X } from "lucide-react";
import { type ComponentProps, cloneElement, type ReactElement, type ReactNode, useId } from "react";
import { formatDuration } from "../format";
import { Button, IconButton } from "./Button";
import styles from "./Form.module.css";

interface ControlProps {
  id?: string;
  "aria-describedby"?: string;
}

/** Gives one control a label and a hint. */
export function Field({
  label,
  hint,
  children,
}: {
  label: string;
  hint?: ReactNode;
  children: ReactElement<ControlProps>;
}) {
  const id = useId();
  const hintId = hint ? `${id}-hint` : undefined;
  return (
    <div className={styles.field}>
      <label htmlFor={id}>{label}</label>
      {cloneElement(children, { id, "aria-describedby": hintId })}
      {hint && (
        <p id={hintId} className={styles.hint}>
          {hint}
        </p>
      )}
    </div>
  );
}

/** Gives several controls one label and one hint. */
export function FieldGroup({
  label,
  hint,
  children,
}: {
  label: string;
  hint?: ReactNode;
  children: ReactNode;
}) {
  return (
    <fieldset className={styles.field}>
      <legend>{label}</legend>
      {children}
      {hint && <p className={styles.hint}>{hint}</p>}
    </fieldset>
  );
}

export function Checkbox({
  label,
  hint,
  checked,
  disabled,
  onChange,
}: {
  label: ReactNode;
  hint?: ReactNode;
  checked: boolean;
  disabled?: boolean;
  onChange: (checked: boolean) => void;
}) {
  const id = useId();
  const hintId = hint ? `${id}-hint` : undefined;
  return (
    <div className={styles.checkbox}>
      <input
        id={id}
        type="checkbox"
        checked={checked}
        disabled={disabled}
        aria-describedby={hintId}
        onChange={(event) => onChange(event.target.checked)}
      />
      <label htmlFor={id}>{label}</label>
      {hint && (
        <p id={hintId} className={styles.hint}>
          {hint}
        </p>
      )}
    </div>
  );
}

/** The key `/` moves the focus to a page's first one. */
export function SearchInput({
  label,
  value,
  onChange,
  placeholder = label,
  ...rest
}: Omit<ComponentProps<"input">, "onChange"> & {
  label: string;
  value: string;
  onChange: (value: string) => void;
}) {
  return (
    <div className={styles.search}>
      <Search size={15} />
      <input
        type="search"
        aria-label={label}
        aria-keyshortcuts="/"
        placeholder={placeholder}
        spellCheck={false}
        value={value}
        onChange={(event) => onChange(event.target.value)}
        {...rest}
      />
    </div>
  );
}

const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const DURATIONS = [5 * MINUTE, 15 * MINUTE, HOUR, 8 * HOUR, DAY, 7 * DAY, 30 * DAY, 90 * DAY];

/** A choice of common durations, in seconds. With a `max`, there is no choice of null. */
export function DurationSelect({
  value,
  onChange,
  never = "Never",
  max,
  ...rest
}: ControlProps & {
  value: number | null;
  onChange: (seconds: number | null) => void;
  /** What null is called. */
  never?: string;
  max?: number | null;
  disabled?: boolean;
}) {
  const allowed = DURATIONS.filter((seconds) => max == null || seconds <= max);
  const choices = [...new Set([...allowed, value, max])].filter((seconds) => seconds != null);
  return (
    <select
      value={value ?? ""}
      onChange={({ target }) => onChange(target.value ? Number(target.value) : null)}
      {...rest}
    >
      {(max == null || value === null) && <option value="">{never}</option>}
      {choices
        .sort((a, b) => a - b)
        .map((seconds) => (
          <option key={seconds} value={seconds}>
            {formatDuration(seconds)}
          </option>
        ))}
    </select>
  );
}

/** A name and a value that are being edited. The id keeps its row's inputs apart from the others. */
export interface Pair {
  id: number;
  name: string;
  value: string;
}

let nextPairId = 0;

export function toPairs(record: Record<string, string>): Pair[] {
  return Object.entries(record).map(([name, value]) => ({ id: nextPairId++, name, value }));
}

export function fromPairs(pairs: readonly Pair[]): Record<string, string> {
  const named = pairs.filter(({ name }) => name.trim());
  return Object.fromEntries(named.map(({ name, value }) => [name.trim(), value]));
}

/** Edits labels or variables. */
export function PairsField({
  label,
  hint,
  parts: [nameLabel, valueLabel] = ["Name", "Value"],
  value: pairs,
  onChange,
}: {
  label: string;
  hint?: ReactNode;
  /** What the two parts of a pair are called. */
  parts?: [string, string];
  value: readonly Pair[];
  onChange: (pairs: Pair[]) => void;
}) {
  const edit = (id: number, change: Partial<Pair>) =>
    onChange(pairs.map((pair) => (pair.id === id ? { ...pair, ...change } : pair)));
  return (
    <FieldGroup label={label} hint={hint}>
      {pairs.map(({ id, name, value }, index) => (
        <div key={id} className={styles.pair}>
          <input
            aria-label={`${nameLabel} ${index + 1}`}
            placeholder={nameLabel}
            // biome-ignore lint/a11y/noAutofocus: only a row that was just added has no name.
            autoFocus={name === ""}
            required={value !== ""}
            value={name}
            onChange={({ target }) => edit(id, { name: target.value })}
          />
          <input
            aria-label={`${valueLabel} ${index + 1}`}
            placeholder={valueLabel}
            value={value}
            onChange={({ target }) => edit(id, { value: target.value })}
          />
          <IconButton
            icon={X}
            label={`Remove ${name || "this row"}`}
            onClick={() => onChange(pairs.filter((pair) => pair.id !== id))}
          />
        </div>
      ))}
      <div>
        <Button size="sm" icon={Plus} onClick={() => onChange([...pairs, ...toPairs({ "": "" })])}>
          Add
        </Button>
      </div>
    </FieldGroup>
  );
}
