/** Notices connections that have gone silent. They share one timer, since one for each read is slow. */

/** The gateway sends a keep-alive every 15 s, so a connection that is silent this long is dead. */
const SILENCE_MS = 45_000;
const TICK_MS = 1000;

interface Connection {
  close(): void;
}

/** When each connection began to wait. */
const waiting = new Map<Connection, number>();
let timer: ReturnType<typeof setInterval> | undefined;

/** Closes the connection unless `stopWaiting` is called in time. */
export function startWaiting(connection: Connection): void {
  waiting.set(connection, performance.now());
  if (timer !== undefined) return;
  timer = setInterval(tick, TICK_MS);
  // In Node, it must not delay the program's end.
  Object(timer).unref?.();
}

export function stopWaiting(connection: Connection): void {
  waiting.delete(connection);
}

function tick(): void {
  for (const [connection, since] of waiting) {
    if (performance.now() - since >= SILENCE_MS) connection.close();
  }
  if (waiting.size > 0) return;
  clearInterval(timer);
  timer = undefined;
}
