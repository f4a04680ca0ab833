/**
 * The tab's one stream of changes to sandboxes, which also tells whether the gateway is there.
 *
 * A broken stream is not resumed. A new one is opened, and listeners are told to read again what
 * they show, which they must do after a long outage in any case. Over HTTP/1.1 a browser allows
 * six connections to the gateway for all tabs together, so a hidden tab closes its stream.
 */

import type { Client, models } from "@coppice/sdk";
import { Store } from "../ui/store";
import { errorCode } from "./errors";

export interface ChangeListener {
  /** A sandbox after a change. Its `env` and `network` are empty. */
  onChange?: (sandbox: models.Sandbox) => void;
  /** No change is missed from now on, but earlier ones may have been. */
  onOpen?: () => void;
  /** The gateway answers again, after it did not. */
  onRecovery?: () => void;
  onUnauthorized?: () => void;
}

const RECONNECT_MS = 1000;

export class ChangeFeed {
  /** True while the stream cannot be opened. A break that mends at once does not count. */
  readonly outage = new Store(false);
  readonly #client: Client;
  readonly #listeners = new Set<ChangeListener>();

  constructor(client: Client) {
    this.#client = client;
  }

  subscribe(listener: ChangeListener): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /** Follows the changes whenever the tab is visible, until the returned function is called. */
  start(): () => void {
    let current: AbortController | undefined;
    const restart = () => {
      current?.abort();
      if (document.hidden) return;
      current = new AbortController();
      void this.#follow(current.signal);
    };
    restart();
    const stop = new AbortController();
    document.addEventListener("visibilitychange", restart, { signal: stop.signal });
    // A connection that has lost its network can stay open for a long time.
    addEventListener("offline", restart, { signal: stop.signal });
    return () => {
      stop.abort();
      current?.abort();
    };
  }

  async #follow(signal: AbortSignal): Promise<void> {
    while (!signal.aborted) {
      let opened = false;
      try {
        const options = { signal, retrySeconds: 0, reconnectSeconds: 0 };
        const changes = await this.#client.events.follow(options);
        opened = true;
        const recovered = this.outage.get();
        this.outage.set(false);
        for (const listener of this.#listeners) {
          if (recovered) listener.onRecovery?.();
          listener.onOpen?.();
        }
        for await (const { sandbox } of changes) {
          for (const listener of this.#listeners) listener.onChange?.(sandbox);
        }
      } catch (error) {
        if (signal.aborted) return;
        if (errorCode(error) === "unauthorized") {
          for (const listener of this.#listeners) listener.onUnauthorized?.();
          return;
        }
        if (!opened) this.outage.set(true);
      }
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS * (1 + Math.random())));
    }
  }
}
