/**
 * What only Node can do. The package's entry point for Node installs it, so that the rest of the
 * SDK imports nothing from Node, and bundles for a browser as it is.
 */

import { ConfigError } from "./errors.ts";
import type { Chunks } from "./http/bytes.ts";

export interface Credentials {
  url: string;
  apiKey: string | null;
}

/** A TCP connection to a port in a sandbox. Its two directions end separately. */
export interface Tunnel extends AsyncDisposable {
  readonly readable: ReadableStream<Uint8Array>;
  readonly writable: WritableStream<Uint8Array>;
  /** Resets the connection. */
  close(): void;
}

/** A local file, or a directory as a tar. */
export interface LocalContent {
  isDirectory: boolean;
  mode: number;
  open(): Chunks;
}

/** A directory with a Dockerfile, packed as a build's context. */
export interface BuildContext {
  dockerfile: string;
  /** A name that only the same content has. */
  name: string;
  open(): Chunks;
  remove(): Promise<void>;
}

export interface Platform {
  /** Fills in what is not given from the environment, or from a local `coppice dev`. */
  findCredentials(given: Partial<Credentials>): Credentials;
  /** While a handler is set, a signal that would end the process first waits for it. */
  setInterruptHandler(handler: (() => Promise<void>) | undefined): void;
  readLocal(path: string): Promise<LocalContent>;
  saveFile(path: string, content: Chunks, mode: number | undefined): Promise<void>;
  saveDirectory(path: string, tar: Chunks): Promise<void>;
  packBuildContext(directory: string, dockerfile: string | undefined): Promise<BuildContext>;
  /** Resolves to the HTTP response if the server refuses the upgrade. */
  openTunnel(url: string, init: RequestInit): Promise<Tunnel | Response>;
}

export let platform: Platform | undefined;

export function setPlatform(implementation: Platform): void {
  platform = implementation;
}

export function requireNode(feature: string): Platform {
  if (!platform) throw new ConfigError(`${feature} needs Node`);
  return platform;
}
