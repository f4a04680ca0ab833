/// <reference lib="esnext.disposable" preserve="true" />

export { Client } from "./api/client.ts";
export type { CommandEvent, CommandEvents, Output, StartCommand } from "./api/commands.ts";
export type {
  FileOptions,
  FilesApi,
  ListFilesOptions,
  MoveOptions,
  PathOrEntry,
  ReadOnlyFilesApi,
  WatchOptions,
  WriteOptions,
} from "./api/files.ts";
export type { BuildEvent } from "./api/templates.ts";
export * from "./errors.ts";
export type * as models from "./generated/models.ts";
export { BranchError, type Branches } from "./handles/branches.ts";
export type { Command, CommandLine, RunOptions, StartOptions } from "./handles/command.ts";
export {
  CommandFailedError,
  CommandLostError,
  type CommandResult,
  type WaitOptions,
} from "./handles/command-result.ts";
export type { Files, ReadOnlyFiles, SandboxFiles } from "./handles/files.ts";
export { type HandleOptions, scoped } from "./handles/handle.ts";
export type {
  Cell,
  CellError,
  CellOptions,
  CellResult,
  Context,
  Contexts,
} from "./handles/interpreter.ts";
export { cleanUpBeforeExit } from "./handles/interrupt.ts";
export {
  type BranchOptions,
  type CreateOptions,
  type MapOptions,
  Sandbox,
  type TerminalOptions,
} from "./handles/sandbox.ts";
export { Snapshot } from "./handles/snapshot.ts";
export { Build, type LogOptions, type StartBuildOptions, Template } from "./handles/template.ts";
export { Volume } from "./handles/volume.ts";
export type { ByteRange, Download } from "./http/download.ts";
export type { EventStream, StreamOptions } from "./http/event-stream.ts";
export type { Page, Pager } from "./http/pager.ts";
export type { CallOptions, ClientOptions } from "./http/transport.ts";
export type { Content } from "./http/upload.ts";
export type { Tunnel } from "./platform.ts";
