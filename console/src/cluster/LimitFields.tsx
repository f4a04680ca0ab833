import { Grid } from "../ui";
import type { Limit } from "./limits";
import { NumberField } from "./NumberField";

export type LimitValues<Name extends string> = { [N in Name]?: number | null };

/** A field for each limit. An empty one is null, which lifts the limit. */
export function LimitFields<Name extends string>({
  limits,
  values,
  onChange,
}: {
  limits: readonly Limit<Name>[];
  values: LimitValues<Name>;
  onChange: (values: LimitValues<Name>) => void;
}) {
  return (
    <Grid min={150}>
      {limits.map(({ name, label, unit, scale, hint, format }) => {
        const value = values[name];
        return (
          <NumberField
            key={name}
            label={unit ? `${label} (${unit})` : label}
            hint={unit && value && !scale ? `That is ${format(value)}.` : hint}
            blank="No limit"
            scale={scale}
            value={value}
            onChange={(changed) => onChange({ ...values, [name]: changed })}
          />
        );
      })}
    </Grid>
  );
}
