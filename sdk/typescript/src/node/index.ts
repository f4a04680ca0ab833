/** The package's entry point in Node: the whole SDK, and what only Node can do. */

import { setPlatform } from "../platform.ts";
import { packBuildContext } from "./build-context.ts";
import { findCredentials } from "./credentials.ts";
import { readLocal, saveFile } from "./local-files.ts";
import { setInterruptHandler } from "./signals.ts";
import { unpackTar } from "./tar-unpack.ts";

setPlatform({
  findCredentials,
  setInterruptHandler,
  readLocal,
  saveFile,
  saveDirectory: unpackTar,
  packBuildContext,
  // Node's own HTTP and TLS modules are slow to load, and only a tunnel needs them.
  openTunnel: async (url, init) => (await import("./tunnel.ts")).openTunnel(url, init),
});

export * from "../index.ts";
