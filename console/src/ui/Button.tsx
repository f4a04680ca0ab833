import { Check, Copy, LoaderCircle, type LucideIcon } from "lucide-react";
import { type ComponentProps, type ReactNode, useEffect, useState } from "react";
import { Link } from "wouter";
import styles from "./Button.module.css";
import { toast } from "./Toast";

interface Appearance {
  variant?: "primary" | "danger" | "ghost";
  size?: "sm";
  icon?: LucideIcon;
}

type ButtonProps = Appearance &
  ComponentProps<"button"> & {
    busy?: boolean;
    /** Shows only the icon on a phone. */
    compact?: boolean;
  };

export function Spinner() {
  return <LoaderCircle size={15} className={styles.spinner} />;
}

/** While it is `busy` it ignores clicks but keeps the focus, which a disabled button would lose. */
export function Button({
  variant,
  size,
  icon: Icon,
  busy,
  compact,
  className = "",
  onClick,
  children,
  ...rest
}: ButtonProps) {
  return (
    <button
      type="button"
      className={`${styles.button} ${className}`}
      data-variant={variant}
      data-size={size}
      data-compact={compact || undefined}
      aria-disabled={busy || undefined}
      onClick={busy ? (event) => event.preventDefault() : onClick}
      {...rest}
    >
      {busy ? <Spinner /> : Icon && <Icon size={15} />}
      {children}
    </button>
  );
}

export function ButtonLink({
  href,
  variant,
  size,
  icon: Icon,
  children,
}: Appearance & { href: string; children: ReactNode }) {
  return (
    <Link href={href} className={styles.button} data-variant={variant} data-size={size}>
      {Icon && <Icon size={15} />}
      {children}
    </Link>
  );
}

export function IconButton({
  label,
  ...rest
}: Omit<ButtonProps, "children"> & { icon: LucideIcon; label: string }) {
  return <Button variant="ghost" aria-label={label} title={label} data-square {...rest} />;
}

async function writeClipboard(text: string): Promise<void> {
  if (isSecureContext) return navigator.clipboard.writeText(text);
  // Over plain HTTP, to any host but this machine, browsers have only this older way.
  const fill = (event: ClipboardEvent) => {
    event.preventDefault();
    event.clipboardData?.setData("text/plain", text);
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) throw new Error("copying was refused");
}

export function CopyButton({ text, label = "Copy" }: { text: string; label?: string }) {
  const [copied, setCopied] = useState(false);
  useEffect(() => {
    if (!copied) return;
    const timer = setTimeout(() => setCopied(false), 1500);
    return () => clearTimeout(timer);
  }, [copied]);

  async function copy() {
    try {
      await writeClipboard(text);
      setCopied(true);
    } catch {
      toast("The browser did not allow copying. Select the text, and copy it by hand.", "danger");
    }
  }

  return (
    <IconButton
      size="sm"
      icon={copied ? Check : Copy}
      label={copied ? "Copied" : label}
      onClick={copy}
    />
  );
}
