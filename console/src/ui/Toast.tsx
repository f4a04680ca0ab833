import { CircleAlert, CircleCheck, X } from "lucide-react";
import { createPortal } from "react-dom";
import { Store, useStore } from "./store";
import styles from "./Toast.module.css";

interface Toast {
  id: number;
  message: string;
  tone: "success" | "danger";
}

const MAX_TOASTS = 4;
const toasts = new Store<Toast[]>([]);
let nextId = 0;

/** All that is outside the topmost dialog is dimmed and inert, so the toasts go inside it. */
const openDialogs = new Store<HTMLElement[]>([]);

/** Shows toasts in this dialog until the returned function is called. */
export function hostToasts(dialog: HTMLElement): () => void {
  openDialogs.set([...openDialogs.get(), dialog]);
  return () => openDialogs.set(openDialogs.get().filter((other) => other !== dialog));
}

function dismiss(id: number): void {
  toasts.set(toasts.get().filter((toast) => toast.id !== id));
}

/** Reports how an action ended. An error stays until it is dismissed, so that it is not missed. */
export function toast(message: string, tone: Toast["tone"] = "success"): void {
  const id = nextId++;
  const others = toasts.get().filter((toast) => toast.message !== message);
  toasts.set([...others, { id, message, tone }].slice(-MAX_TOASTS));
  if (tone === "success") setTimeout(() => dismiss(id), 4000);
}

export function Toasts() {
  const host = useStore(openDialogs).at(-1) ?? document.body;
  return createPortal(
    <section className={styles.toasts} aria-label="Notifications" aria-live="polite">
      {useStore(toasts).map(({ id, message, tone }) => (
        <div key={id} className={styles.toast} data-tone={tone}>
          {tone === "success" ? <CircleCheck size={16} /> : <CircleAlert size={16} />}
          <p>{message}</p>
          <button type="button" aria-label="Dismiss" onClick={() => dismiss(id)}>
            <X size={14} />
          </button>
        </div>
      ))}
    </section>,
    host,
  );
}
