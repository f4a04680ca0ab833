import { Field } from "../ui";

/** A field for a whole number. It is empty for null, which `blank` then describes. */
export function NumberField({
  label,
  hint,
  blank,
  min = 0,
  value,
  onChange,
}: {
  label: string;
  hint?: string | undefined;
  /** Without this, a number is required. */
  blank?: string;
  min?: number;
  value: number | null | undefined;
  onChange: (value: number | null) => void;
}) {
  return (
    <Field label={label} hint={hint}>
      <input
        type="number"
        inputMode="numeric"
        min={min}
        required={blank === undefined}
        placeholder={blank}
        value={value ?? ""}
        onChange={({ target }) => onChange(target.value === "" ? null : target.valueAsNumber)}
      />
    </Field>
  );
}
