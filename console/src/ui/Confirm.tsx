import { createContext, type ReactNode, use, useCallback, useEffect, useState } from "react";
import { useLocation } from "wouter";
import { FormDialog } from "./Dialog";
import styles from "./Dialog.module.css";

export interface Confirmation {
  title: string;
  /** Says what will be lost. */
  body: ReactNode;
  /** The text of the button that confirms. */
  submit: string;
  run: () => unknown;
  /** True unless it is given. */
  danger?: boolean;
}

let nextId = 0;

const ConfirmContext = createContext<(confirmation: Confirmation) => void>(() => {
  throw new Error("useConfirm needs a ConfirmProvider");
});

/** Returns a function that asks before it runs an action, and shows the action's error. */
export function useConfirm() {
  return use(ConfirmContext);
}

export function ConfirmProvider({ children }: { children: ReactNode }) {
  const [asked, setAsked] = useState<Confirmation & { id: number }>();
  const ask = useCallback((next: Confirmation) => setAsked({ ...next, id: nextId++ }), []);
  // A question belongs to the page that asked it.
  const [path] = useLocation();
  // biome-ignore lint/correctness/useExhaustiveDependencies: it runs for each new path.
  useEffect(() => setAsked(undefined), [path]);
  return (
    <ConfirmContext value={ask}>
      {children}
      {asked && (
        <FormDialog
          key={asked.id}
          title={asked.title}
          submit={asked.submit}
          danger={asked.danger ?? true}
          onSubmit={asked.run}
          onClose={() => setAsked(undefined)}
        >
          <div className={styles.prose}>{asked.body}</div>
        </FormDialog>
      )}
    </ConfirmContext>
  );
}
