import type { Client, models } from "@coppice/sdk";
import type { EmulatorInput } from "./emulator";

/** A terminal's answers start with this byte. */
const ESC = 0x1b;
const MAX_WAITING_ANSWERS = 1024;

/**
 * Sends a terminal's keys and sizes to its command. Requests could overtake one another, so only one
 * is in flight at a time, and what is typed meanwhile goes together in the next.
 */
export class TerminalInput implements EmulatorInput {
  readonly #client: Client;
  readonly #target: { sandbox: string; command: string; generation: number };
  readonly #onError: (error: unknown) => void;
  #typed: Uint8Array[] = [];
  #size: models.TerminalSize | undefined;
  #sending = false;

  constructor(
    client: Client,
    target: { sandbox: string; command: string; generation: number },
    onError: (error: unknown) => void,
  ) {
    this.#client = client;
    this.#target = target;
    this.#onError = onError;
  }

  onData(bytes: Uint8Array): void {
    // A guest can ask the terminal questions without end, and never read the answers.
    if (this.#typed.length >= MAX_WAITING_ANSWERS && bytes[0] === ESC) return;
    this.#typed.push(bytes);
    void this.#send();
  }

  onResize(size: models.TerminalSize): void {
    this.#size = size;
    void this.#send();
  }

  async #send(): Promise<void> {
    if (this.#sending) return;
    this.#sending = true;
    const { commands } = this.#client;
    const { sandbox, command, generation } = this.#target;
    try {
      while (this.#size || this.#typed.length > 0) {
        const [size, typed] = [this.#size, this.#typed];
        this.#size = undefined;
        this.#typed = [];
        // A resize fails if the command has just ended, which its output says anyway.
        if (size) await commands.resize(sandbox, command, { ...size, generation }).catch(() => {});
        if (typed.length === 0) continue;
        const data = Uint8Array.from(typed.flatMap((bytes) => [...bytes]));
        await commands.writeStdin(sandbox, command, data, { generation });
      }
    } catch (error) {
      // The rest of a line whose start was lost could be a very different command.
      this.#typed = [];
      this.#onError(error);
    } finally {
      this.#sending = false;
    }
  }
}
