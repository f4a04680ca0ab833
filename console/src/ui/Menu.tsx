import { Ellipsis, type LucideIcon } from "lucide-react";
import { type KeyboardEvent, type ToggleEvent, useEffect, useId, useRef, useState } from "react";
import { flushSync } from "react-dom";
import { IconButton } from "./Button";
import styles from "./Menu.module.css";

export interface MenuItem {
  label: string;
  icon?: LucideIcon;
  danger?: boolean;
  onSelect: () => void;
}

/** Puts the menu under its button, or above it where there is no room. */
function place(menu: HTMLElement, button: HTMLElement): void {
  const { top, bottom, right } = button.getBoundingClientRect();
  const fitsBelow = bottom + menu.offsetHeight + 8 < innerHeight;
  menu.style.top = `${scrollY + (fitsBelow ? bottom + 4 : top - menu.offsetHeight - 4)}px`;
  menu.style.left = `${Math.max(8, right - menu.offsetWidth)}px`;
}

function moveFocus(event: KeyboardEvent<HTMLElement>): void {
  const menu = event.currentTarget;
  if (event.key === "Tab") menu.hidePopover();
  const items = [...menu.querySelectorAll("button")];
  const at = items.indexOf(event.target as HTMLButtonElement);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: -1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  items.at(to % items.length)?.focus();
}

/** A button that opens further actions. With no items, it is left out. */
export function Menu({ label, items }: { label: string; items: readonly (MenuItem | false)[] }) {
  const id = useId();
  const button = useRef<HTMLButtonElement>(null);
  const menu = useRef<HTMLDivElement>(null);
  const [open, setOpen] = useState(false);
  useEffect(() => {
    if (!open) return;
    const follow = () => menu.current && button.current && place(menu.current, button.current);
    addEventListener("resize", follow);
    return () => removeEventListener("resize", follow);
  }, [open]);
  const shown = items.filter((item) => item !== false);
  if (shown.length === 0) return null;

  function onToggle({ newState, currentTarget }: ToggleEvent<HTMLElement>) {
    flushSync(() => setOpen(newState === "open"));
    if (newState !== "open" || !button.current) return;
    place(currentTarget, button.current);
    currentTarget.querySelector("button")?.focus();
  }

  return (
    <>
      <IconButton
        ref={button}
        icon={Ellipsis}
        label={label}
        popoverTarget={id}
        aria-haspopup="menu"
        aria-expanded={open}
      />
      <div
        ref={menu}
        id={id}
        popover="auto"
        role="menu"
        aria-label={label}
        className={styles.menu}
        onToggle={onToggle}
        onKeyDown={moveFocus}
      >
        {open &&
          shown.map(({ label, icon: Icon, danger, onSelect }) => (
            <button
              key={label}
              type="button"
              role="menuitem"
              tabIndex={-1}
              data-danger={danger || undefined}
              onClick={() => {
                // A dialog that the item opens gives the focus back to whatever had it.
                button.current?.focus();
                menu.current?.hidePopover();
                onSelect();
              }}
            >
              {Icon && <Icon size={15} />}
              {label}
            </button>
          ))}
      </div>
    </>
  );
}
