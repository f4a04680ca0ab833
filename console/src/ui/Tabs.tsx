import type { LucideIcon } from "lucide-react";
import { type ReactNode, useId } from "react";
import { Link, useLocation } from "wouter";
import styles from "./Tabs.module.css";

export interface Tab {
  href: string;
  label: ReactNode;
  icon?: LucideIcon;
  /** By default, whether the current path is `href`. */
  active?: boolean;
}

/** On a narrow screen the tabs scroll sideways, and the current one may start out of sight. */
function keepInView(tab: HTMLAnchorElement | null) {
  const bar = tab?.parentElement;
  if (!bar) return;
  const observer = new ResizeObserver(() => {
    bar.scrollLeft = tab.offsetLeft - (bar.clientWidth - tab.clientWidth) / 2;
  });
  observer.observe(bar);
  return () => observer.disconnect();
}

/** Tabs are links, since every view has its own URL. */
export function Tabs({ label, items }: { label: string; items: readonly (Tab | false)[] }) {
  const [path] = useLocation();
  return (
    <nav aria-label={label} className={styles.tabs}>
      {items
        .filter((item) => item !== false)
        .map(({ href, label, icon: Icon, active = href === path }) => (
          <Link
            key={href}
            href={href}
            aria-current={active ? "page" : undefined}
            ref={active ? keepInView : undefined}
          >
            {Icon && <Icon size={15} />}
            {label}
          </Link>
        ))}
    </nav>
  );
}

/** A choice among a few values. These are radio buttons, so the arrow keys move between them. */
export function Segmented<T extends string>({
  label,
  value,
  onChange,
  options,
}: {
  label: string;
  value: T;
  onChange: (value: NoInfer<T>) => void;
  options: readonly { value: T; label: ReactNode }[];
}) {
  const name = useId();
  return (
    <div role="radiogroup" aria-label={label} className={styles.segmented}>
      {options.map((option) => (
        <label key={option.value}>
          <input
            type="radio"
            name={name}
            checked={option.value === value}
            onChange={() => onChange(option.value)}
          />
          {option.label}
        </label>
      ))}
    </div>
  );
}
