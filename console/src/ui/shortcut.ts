import { useEffect, useEffectEvent } from "react";

/** Where a key belongs to a control, and is no shortcut. The terminal is a `textarea`. */
const CONTROLS =
  "input:not([type=checkbox]), textarea, select, [contenteditable], dialog, [role=menu]";

/** Runs `action` when `key` is pressed with no modifier, unless the user is typing. */
export function useShortcut(key: string, action: () => void): void {
  const onKeyDown = useEffectEvent((event: KeyboardEvent) => {
    if (event.key !== key || event.ctrlKey || event.metaKey || event.altKey) return;
    // The path also leads into a shadow root, which hides the editor from `event.target`.
    const isControl = (node: EventTarget) => node instanceof Element && node.matches(CONTROLS);
    if (event.defaultPrevented || event.composedPath().some(isControl)) return;
    event.preventDefault();
    action();
  });
  useEffect(() => {
    const listener = (event: KeyboardEvent) => onKeyDown(event);
    addEventListener("keydown", listener);
    return () => removeEventListener("keydown", listener);
  }, []);
}
