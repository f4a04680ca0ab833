/**
 * Cleaning up after Ctrl-C, and after an abort.
 *
 * A signal ends Node without running any `finally`, so whatever a block would have deleted is listed
 * here. Only two things are ever listed: what a running block owns, and what is still being created,
 * whose id the program has therefore never seen.
 */

import { abortable } from "../http/abort.ts";
import type { CallOptions } from "../http/transport.ts";
import { platform } from "../platform.ts";

/** How long an aborted call waits for its undo, which then goes on in the background. */
const UNDO_GRACE_MS = 10_000;

type Cleanup = () => Promise<unknown>;

const cleanups = new Set<Cleanup>();
let isExiting = false;

/** Runs `cleanup` if the process is interrupted before the returned function is called. */
export function onInterrupt(cleanup: Cleanup): () => void {
  cleanups.add(cleanup);
  platform?.setInterruptHandler(cleanUpBeforeExit);
  return () => {
    cleanups.delete(cleanup);
    if (cleanups.size === 0) platform?.setInterruptHandler(undefined);
  };
}

/**
 * Deletes what the running `scoped` and `await using` blocks own, and undoes the creates that are
 * under way. The SDK does this on Ctrl-C, unless your program has a signal handler of its own.
 * Await this in such a handler, before `process.exit`.
 */
export async function cleanUpBeforeExit(): Promise<void> {
  isExiting = true;
  const all = [...cleanups];
  const outcomes = await Promise.allSettled(all.map((cleanup) => cleanup()));
  // A volume can be deleted only after the sandboxes that mount it, so failures get a second turn.
  const failed = all.filter((_, index) => outcomes[index]?.status === "rejected");
  await Promise.all(failed.map((cleanup) => cleanup().catch(warnOfLeak)));
}

/**
 * Never settles once the process is on its way out. The program would otherwise create more, or die
 * of an error that the cleanup caused, before the cleanup is done.
 */
export function haltIfExiting(): Promise<never> | undefined {
  return isExiting ? new Promise(() => {}) : undefined;
}

export function warnOfLeak(error: unknown): void {
  console.warn(`coppice: could not clean up: ${error}`);
}

/**
 * Creates something that must not be left behind. A request that was dropped could still take effect,
 * so after an abort or Ctrl-C it is seen through, and its result goes to `undo`.
 */
export async function createOrUndo<Request extends CallOptions, Created>(
  request: Request,
  create: (request: Request) => Promise<Created>,
  undo: (created: Created) => Promise<unknown>,
): Promise<Created> {
  const { signal, idempotencyKey } = request;
  // The caller's own key may return what an earlier run created, and can fetch it again later.
  if (idempotencyKey !== undefined) return create(request);
  if (isExiting) await haltIfExiting();
  signal?.throwIfAborted();

  const pending = create(Object.assign({}, request, { settleOnAbort: true }));
  const cleanup = () => pending.then(undo, () => {});
  const unregister = onInterrupt(cleanup);
  try {
    const created = await abortable(pending, signal);
    unregister();
    return created;
  } catch (error) {
    const undone = cleanup().catch(warnOfLeak).finally(unregister);
    await abortable(undone, AbortSignal.timeout(UNDO_GRACE_MS)).catch(() => {});
    throw error;
  } finally {
    if (isExiting) await haltIfExiting();
  }
}
