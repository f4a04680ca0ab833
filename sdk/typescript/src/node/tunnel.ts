/**
 * TCP over the gateway's WebSocket. Node 20 has no WebSocket client, and the standard one can send no
 * key and has no backpressure, so this speaks the small part of RFC 6455 that the gateway uses.
 */

import { randomBytes } from "node:crypto";
import http from "node:http";
import https from "node:https";
import type { Duplex } from "node:stream";
import { CoppiceError, ProtocolError, TransportError } from "../errors.ts";
import { type Chunks, encode, toStream } from "../http/bytes.ts";
import { networkFailure } from "../http/failure.ts";
import type { Tunnel } from "../platform.ts";
import { ByteReader } from "./byte-reader.ts";

const Opcode = { continuation: 0, text: 1, binary: 2, close: 8, ping: 9, pong: 10 } as const;
const NORMAL_CLOSURE = 1000;
const MAX_RECEIVED_BYTES = 256 << 10;
/** The most that a frame's 16-bit length can hold. */
const MAX_SENT_BYTES = 0xffff;

export function openTunnel(
  url: string,
  { headers, signal }: RequestInit,
): Promise<Tunnel | Response> {
  return new Promise((resolve, reject) => {
    const request = (url.startsWith("https:") ? https : http).get(url, {
      agent: false,
      ...(signal && { signal }),
      headers: {
        ...Object.fromEntries(new Headers(headers)),
        connection: "upgrade",
        upgrade: "websocket",
        "sec-websocket-version": "13",
        "sec-websocket-key": randomBytes(16).toString("base64"),
      },
    });
    request.on("error", (cause) => reject(networkFailure(cause, url, signal)));
    request.on("upgrade", (_, socket, head) => {
      socket.setNoDelay().unshift(head);
      resolve(new WebSocketTunnel(socket, url));
    });
    request.on("response", (refusal) => {
      const { statusCode = 0, headers } = refusal;
      // A `Response` cannot have every status, and any other than an error's is a proxy's mistake.
      const status = statusCode >= 400 && statusCode < 600 ? statusCode : 502;
      const init = { status, headers: { "retry-after": headers["retry-after"] ?? "" } };
      resolve(new Response(toStream<Uint8Array>(refusal), init));
    });
  });
}

export class WebSocketTunnel implements Tunnel {
  readonly readable: ReadableStream<Uint8Array>;
  readonly writable: WritableStream<Uint8Array>;
  readonly #socket: Duplex;
  readonly #url: string;
  readonly #reader: ByteReader;

  constructor(socket: Duplex, url: string) {
    // Reads and writes report the socket's errors.
    this.#socket = socket.on("error", () => {});
    this.#url = url;
    this.#reader = new ByteReader(socket, () => new TransportError("the tunnel broke"));
    this.readable = toStream(this.#receive(), () => this.close());
    this.writable = new WritableStream({
      write: async (chunk) => {
        for (let offset = 0; offset < chunk.length; offset += MAX_SENT_BYTES) {
          await this.#send(Opcode.binary, chunk.subarray(offset, offset + MAX_SENT_BYTES));
        }
      },
      close: () => this.#send(Opcode.text, encode("end")),
      abort: () => this.close(),
    });
  }

  close(): void {
    this.#socket.destroy();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }

  async *#receive(): Chunks {
    for (let data = await this.#nextData(); data; data = await this.#nextData()) yield data;
    // The port has ended its direction. The gateway closes the WebSocket once ours has ended too.
    this.#nextData().catch(() => {});
  }

  /** Returns undefined at the gateway's `end`, and when it closes the WebSocket normally. */
  async #nextData(): Promise<Buffer | undefined> {
    try {
      for (;;) {
        const [opcode, payload] = await this.#readFrame();
        if (opcode === Opcode.binary || opcode === Opcode.continuation) return payload;
        if (opcode === Opcode.text) return undefined;
        if (opcode === Opcode.ping) this.#send(Opcode.pong, payload).catch(() => {});
        if (opcode !== Opcode.close) continue;
        if (payload.length < 2 || payload.readUInt16BE() !== NORMAL_CLOSURE) {
          throw new TransportError(`the tunnel broke: ${payload.subarray(2)}`);
        }
        this.close();
        return undefined;
      }
    } catch (error) {
      this.close();
      throw error instanceof CoppiceError ? error : networkFailure(error, this.#url);
    }
  }

  async #readFrame(): Promise<[opcode: number, payload: Buffer]> {
    const header = await this.#reader.read(2);
    let length = header.readUInt8(1);
    if (length === 126) length = (await this.#reader.read(2)).readUInt16BE();
    else if (length === 127) length = Number((await this.#reader.read(8)).readBigUInt64BE());
    if (length > MAX_RECEIVED_BYTES) throw new ProtocolError("a tunnel's message is too large");
    return [header.readUInt8(0) & 0x0f, await this.#reader.read(length)];
  }

  /** A client's frames are final here, and always masked. */
  #send(opcode: number, payload: Uint8Array): Promise<void> {
    const { length } = payload;
    const size = length < 126 ? [0x80 | length] : [0x80 | 126, length >> 8, length & 0xff];
    const mask = randomBytes(4);
    const masked = payload.map((byte, index) => byte ^ (mask[index % 4] ?? 0));
    const frame = Buffer.concat([Uint8Array.of(0x80 | opcode, ...size), mask, masked]);
    return new Promise((resolve, reject) => {
      this.#socket.write(frame, (cause) =>
        cause ? reject(networkFailure(cause, this.#url)) : resolve(),
      );
    });
  }
}
