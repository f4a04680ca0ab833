import { X } from "lucide-react";
import { type ReactNode, type SubmitEvent, useId, useLayoutEffect, useRef, useState } from "react";
import { createPortal } from "react-dom";
import { errorMessage } from "../api/errors";
import { Button, IconButton } from "./Button";
import styles from "./Dialog.module.css";
import { Notice } from "./States";
import { hostToasts, toast } from "./Toast";

export interface DialogProps {
  title: string;
  onClose: () => void;
  footer?: ReactNode;
  wide?: boolean;
  children?: ReactNode;
}

/** A modal dialog, open for as long as it is mounted. The browser traps and restores the focus. */
export function Dialog({ title, onClose, footer, wide, children }: DialogProps) {
  const titleId = useId();
  const ref = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    const dialog = ref.current;
    if (!dialog) return;
    dialog.showModal();
    const release = hostToasts(dialog);
    return () => {
      release();
      dialog.close();
    };
  }, []);

  return createPortal(
    <dialog
      ref={ref}
      className={styles.dialog}
      data-wide={wide || undefined}
      aria-labelledby={titleId}
      onClose={(event) => {
        event.stopPropagation();
        if (!event.currentTarget.open) onClose();
      }}
    >
      <h2 id={titleId}>{title}</h2>
      <div className={styles.body}>{children}</div>
      {footer && <footer>{footer}</footer>}
      {/* This comes last, so that the first field takes the focus. */}
      <IconButton className={styles.close} icon={X} label="Close" onClick={onClose} />
    </dialog>,
    document.body,
  );
}

export interface FormDialogProps<T> extends Omit<DialogProps, "footer"> {
  /** The text of the button that submits. */
  submit: string;
  danger?: boolean;
  disabled?: boolean;
  onSubmit: () => T | Promise<T>;
  /** Runs in place of `onClose` after a success, unless the user has closed the dialog by then. */
  onSuccess?: (result: T) => void;
}

/** A dialog that closes once `onSubmit` succeeds, and otherwise shows why and keeps what was typed. */
export function FormDialog<T>({
  submit,
  danger,
  disabled,
  onSubmit,
  onSuccess,
  children,
  ...dialog
}: FormDialogProps<T>) {
  const formId = useId();
  const form = useRef<HTMLFormElement>(null);
  const [busy, setBusy] = useState(false);
  const [error, setError] = useState<string>();

  async function run(event: SubmitEvent) {
    event.preventDefault();
    event.stopPropagation();
    if (busy) return;
    setBusy(true);
    setError(undefined);
    // The dialog may be closed before the request ends. A failure must be reported even then.
    try {
      const result = await onSubmit();
      if (!form.current) return;
      if (onSuccess) onSuccess(result);
      else dialog.onClose();
    } catch (error) {
      if (form.current) setError(errorMessage(error));
      else toast(errorMessage(error), "danger");
    } finally {
      setBusy(false);
    }
  }

  return (
    <Dialog
      {...dialog}
      footer={
        <>
          {error && (
            <div className={styles.error}>
              <Notice tone="danger">{error}</Notice>
            </div>
          )}
          <Button onClick={dialog.onClose}>{busy ? "Hide" : "Cancel"}</Button>
          <Button
            type="submit"
            form={formId}
            variant={danger ? "danger" : "primary"}
            busy={busy}
            disabled={disabled}
          >
            {submit}
          </Button>
        </>
      }
    >
      <form
        ref={form}
        id={formId}
        onSubmit={run}
        onChange={() => setError(undefined)}
        autoComplete="off"
        spellCheck={false}
      >
        {children}
      </form>
    </Dialog>
  );
}
