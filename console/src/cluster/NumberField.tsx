import { Field } from "../ui";

/** A field for a whole number. It is empty for null, which `blank` then describes. */
export function NumberField({
  label,
  hint,
  blank,
  min = 0,
  scale = 1,
  value,
  onChange,
}: {
  label: string;
  hint?: string | undefined;
  /** Without this, a number is required. */
  blank?: string;
  min?: number;
  /** What is typed is multiplied by this, and may then be a fraction. */
  scale?: number | undefined;
  value: number | null | undefined;
  onChange: (value: number | null) => void;
}) {
  return (
    <Field label={label} hint={hint}>
      <input
        type="number"
        step={scale === 1 ? 1 : "any"}
        min={min}
        required={blank === undefined}
        placeholder={blank}
        value={value == null ? "" : Number((value / scale).toFixed(4))}
        onChange={({ target }) =>
          onChange(target.value === "" ? null : Math.round(target.valueAsNumber * scale))
        }
      />
    </Field>
  );
}
