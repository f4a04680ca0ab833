/** The code interpreter: a server on a port of the `code-interpreter-v1` template. */

import { GuestError, PortClosedError, ProtocolError, TransportError } from "../errors.ts";
import { collect, decode, LineSplitter, parseJson, slice } from "../http/bytes.ts";
import { bodyChunks, responseFailure } from "../http/failure.ts";
import { pathSegment } from "../http/transport.ts";
import type { OutputOptions } from "./command-result.ts";
import { MAX_OUTPUT_BYTES, OutputBuffer } from "./output-buffer.ts";
import type { Sandbox } from "./sandbox.ts";

const PORT = 49_999;
const MAX_LINE_BYTES = 64 << 20;
const MAX_JSON_BYTES = 1 << 20;

/** The interpreter's own errors are plain text. */
const CODES: Record<number, string> = {
  400: "invalid_request",
  404: "not_found",
  409: "conflict",
  413: "too_large",
};

interface Abortable {
  signal?: AbortSignal | undefined;
}

/** One kernel, with its variables. */
export interface Context {
  id: string;
  language: string;
  cwd: string;
}

export interface CellOptions extends OutputOptions, Abortable {
  /** `python` by default. Each language has a default context. */
  language?: string | undefined;
  /** A context or its id, in place of `language`. */
  context?: Context | string | undefined;
  /** Variables for this cell alone. */
  env?: Record<string, string> | undefined;
}

/** A value that a cell displayed, in each of the formats that it has. */
export interface CellResult {
  /** Whether it is the value of the cell's last expression. */
  is_main_result: boolean;
  text?: string;
  html?: string;
  markdown?: string;
  latex?: string;
  svg?: string;
  javascript?: string;
  /** In base64, as `jpeg` and `pdf` are. */
  png?: string;
  jpeg?: string;
  pdf?: string;
  json?: unknown;
  /** A table, as a list for each column. */
  data?: Record<string, unknown[]>;
  /** The data of a matplotlib figure. */
  chart?: Record<string, unknown>;
  /** Any other formats, by MIME type. */
  extra?: Record<string, unknown>;
}

export interface CellError {
  name: string;
  value: string;
  traceback: string;
}

export interface Cell {
  /** The value of the last expression, as text. */
  text: string | undefined;
  results: CellResult[];
  stdout: string;
  stderr: string;
  /** The exception that the code raised. */
  error: CellError | undefined;
  /** Whether output or results past `maxOutputBytes` were left out. */
  truncated: boolean;
}

type CellLine =
  | { type: "stdout" | "stderr"; text: string }
  | ({ type: "result" } & CellResult)
  | ({ type: "error" } & CellError);

async function call(
  sandbox: Sandbox,
  method: string,
  path: string,
  { signal }: Abortable,
  json?: object,
) {
  const body = json ? JSON.stringify(json) : null;
  try {
    const response = await sandbox.request(PORT, path, { method, body, signal: signal ?? null });
    if (!response.ok) throw await responseFailure(response, CODES[response.status]);
    return bodyChunks(response, signal);
  } catch (error) {
    if (!(error instanceof PortClosedError)) throw error;
    const message = `${error.message}; cells need a sandbox of the template code-interpreter-v1`;
    throw new PortClosedError({ ...error, message });
  }
}

async function callForText(...args: Parameters<typeof call>): Promise<string> {
  return decode(await collect(slice(await call(...args), 0, MAX_JSON_BYTES)));
}

/** A cell is never retried, because the interpreter has no idempotency keys. */
export async function runCell(sandbox: Sandbox, code: string, options: CellOptions): Promise<Cell> {
  try {
    return await execute(sandbox, code, options);
  } catch (error) {
    if (!(error instanceof TransportError)) throw error;
    // A port's answer breaks off in the same way if the guest dies, so ask the gateway which it was.
    const probe = await callForText(sandbox, "GET", "/health", options).catch((it) => it);
    throw probe instanceof GuestError ? probe : error;
  }
}

async function execute(sandbox: Sandbox, code: string, options: CellOptions): Promise<Cell> {
  const { language, context, env, onStdout, onStderr, maxOutputBytes = MAX_OUTPUT_BYTES } = options;
  const context_id = typeof context === "object" ? context.id : context;
  const request = { code, language, context_id, env_vars: env };

  const output = {
    stdout: new OutputBuffer(maxOutputBytes),
    stderr: new OutputBuffer(maxOutputBytes),
  };
  const results: CellResult[] = [];
  let resultBytes = 0;
  let error: CellError | undefined;
  const lines = new LineSplitter(MAX_LINE_BYTES);
  for await (const chunk of await call(sandbox, "POST", "/execute", options, request)) {
    for (const text of lines.push(chunk)) {
      const line = parseJson<CellLine | null>(text);
      if (!line) throw new ProtocolError("the interpreter sent a line that is not an object");
      if (line.type === "stdout" || line.type === "stderr") {
        output[line.type].push(String(line.text));
        await (line.type === "stdout" ? onStdout : onStderr)?.(line.text);
      } else if (line.type === "result") {
        const { type, ...result } = line;
        resultBytes += text.length;
        if (resultBytes <= maxOutputBytes) results.push(result);
      } else if (line.type === "error") {
        error = { name: line.name, value: line.value, traceback: line.traceback };
      }
    }
  }
  return {
    text: results.find((result) => result.is_main_result)?.text,
    results,
    stdout: output.stdout.text(),
    stderr: output.stderr.text(),
    error,
    truncated: output.stdout.truncated || output.stderr.truncated || resultBytes > maxOutputBytes,
  };
}

/** The interpreter's contexts in one sandbox. */
export class Contexts {
  readonly #sandbox: Sandbox;

  constructor(sandbox: Sandbox) {
    this.#sandbox = sandbox;
  }

  async create({
    signal,
    ...request
  }: { language?: string; cwd?: string } & Abortable = {}): Promise<Context> {
    return parseJson(await callForText(this.#sandbox, "POST", "/contexts", { signal }, request));
  }

  async list(options: Abortable = {}): Promise<Context[]> {
    return parseJson(await callForText(this.#sandbox, "GET", "/contexts", options));
  }

  /** Gives it a new kernel, which has none of its variables. */
  async restart(id: string, options: Abortable = {}): Promise<void> {
    await callForText(this.#sandbox, "POST", `/contexts/${pathSegment(id)}/restart`, options);
  }

  async delete(id: string, options: Abortable = {}): Promise<void> {
    await callForText(this.#sandbox, "DELETE", `/contexts/${pathSegment(id)}`, options);
  }
}
