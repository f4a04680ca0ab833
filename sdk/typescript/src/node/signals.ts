/** Delays the exit that a signal causes until a handler has run. A second signal exits at once. */

import { constants } from "node:os";

/** Marks the listener of each copy of this package that a program has loaded. */
const OURS = Symbol.for("coppice.signal-listener");
const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;
/** Starting and stopping to listen costs system calls, which calls that are this close share. */
const IDLE_MS = 100;

let handler: (() => Promise<void>) | undefined;
let idleTimer: NodeJS.Timeout | undefined;
let isListening = false;
let isExiting = false;

export function setInterruptHandler(next: typeof handler): void {
  handler = next;
  if (!handler) {
    idleTimer ??= setTimeout(() => handler || stopListening(), IDLE_MS).unref();
    idleTimer.refresh();
  } else if (!isListening) {
    isListening = true;
    // Going first lets it count the program's listeners before a `once` listener removes itself.
    for (const signal of SIGNALS) process.prependListener(signal, onSignal);
  }
}

function stopListening(): void {
  isListening = false;
  for (const signal of SIGNALS) process.off(signal, onSignal);
}

async function onSignal(signal: NodeJS.Signals): Promise<void> {
  // A program that handles the signal may mean to carry on, and must then keep its sandboxes.
  const others = process.listeners(signal).filter((listener) => !(OURS in listener));
  if (others.length > passiveListeners()) return;
  if (!isExiting) {
    isExiting = true;
    await handler?.();
  }
  stopListening();
  process.kill(process.pid, signal);
  // A container's first process ignores that signal.
  process.exit(128 + constants.signals[signal]);
}
Reflect.set(onSignal, OURS, true);

/**
 * Many libraries listen through the package `signal-exit`, which exits only if no other listener is
 * there. If each side left the signal to the other, Ctrl-C would do nothing. These are the counts that
 * its versions 4 and 3 publish for this purpose.
 */
function passiveListeners(): number {
  const emitters = [
    Reflect.get(globalThis, Symbol.for("signal-exit emitter")),
    Reflect.get(process, "__signal_exit_emitter__"),
  ];
  return emitters.reduce((count, emitter) => count + (emitter?.count ?? 0), 0);
}
