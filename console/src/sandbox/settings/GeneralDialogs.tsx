import { useState } from "react";
import { Field, FormDialog, fromPairs, PairsField, toPairs } from "../../ui";
import { mergePatch, type SettingsDialogProps, usePatch } from "./update";

/** Edits names and values, and gives the patch from how they were when the edit began. */
function usePairs(record: Record<string, string>) {
  const [before] = useState(record);
  const [value, onChange] = useState(() => toPairs(record));
  return [{ value, onChange }, mergePatch(before, fromPairs(value))] as const;
}

export function GeneralDialog({ sandbox, onClose }: SettingsDialogProps) {
  const { patch, set, save } = usePatch(sandbox);
  const [field, labels] = usePairs(sandbox.labels);
  return (
    <FormDialog
      title="Name and labels"
      submit="Save"
      onSubmit={() => save({ labels })}
      onClose={onClose}
    >
      <Field
        label="Name"
        hint="Programs that know the sandbox by its old name will no longer find it."
      >
        <input
          value={{ ...sandbox, ...patch }.name ?? ""}
          onChange={({ target }) => set({ name: target.value || null })}
        />
      </Field>
      <PairsField
        label="Labels"
        hint="A key that is limited to a label loses the sandbox when it loses that label."
        {...field}
      />
    </FormDialog>
  );
}

export function VariablesDialog({ sandbox, onClose }: SettingsDialogProps) {
  const { save } = usePatch(sandbox);
  const [field, env] = usePairs(sandbox.env);
  return (
    <FormDialog
      title="Environment variables"
      submit="Save"
      onSubmit={() => save({ env })}
      onClose={onClose}
    >
      <PairsField
        label="Variables"
        hint="They apply to commands that start from now on. The sandbox can read them, so put a credential in its network policy instead."
        {...field}
      />
    </FormDialog>
  );
}
