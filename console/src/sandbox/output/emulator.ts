/**
 * A terminal emulator for a guest's output, which is hostile. Its memory is bounded by the backlog
 * and the scrollback. It makes no links, and never touches the clipboard or the window's title.
 */

import { FitAddon } from "@xterm/addon-fit";
import { type ITheme, Terminal } from "@xterm/xterm";
import "@xterm/xterm/css/xterm.css";
import { formatBytes } from "../../format";
import { resolveColor } from "../../ui";
import { Backlog } from "./backlog";
import { OutputDecoder } from "./decoder";
import { openWithoutInlineStyles } from "./inline-styles";

const SCROLLBACK_LINES = 10_000;
const FONT_SIZE = 13;
const HYPERLINK = 8;
/** The control sequences that xterm.js repeats as often as they say, even billions of times. */
const REPEATED_SEQUENCES = ["b", "I", "L", "M", "S", "T", "Z"];
const MAX_REPEATS = 500;
const encoder = new TextEncoder();

const fontFamily = () => getComputedStyle(document.body).getPropertyValue("--font-mono");

/** The emulator measures its font once, so the font must be there first. */
export function loadFont(): Promise<unknown> {
  return document.fonts.load(`${FONT_SIZE}px ${fontFamily()}`).catch(() => {});
}

function currentTheme(): ITheme {
  const tokens = {
    background: "--surface",
    foreground: "--text",
    cursor: "--accent",
    cursorAccent: "--surface",
    selectionBackground: "--border-strong",
    red: "--danger",
    green: "--success",
    yellow: "--warning",
    blue: "--info",
    magenta: "--chart-4",
    cyan: "--chart-6",
    brightBlack: "--muted",
    brightRed: "--danger",
    brightGreen: "--chart-1",
    brightYellow: "--chart-3",
    brightBlue: "--chart-2",
    brightMagenta: "--chart-4",
    brightCyan: "--chart-6",
  } satisfies ITheme;
  return Object.fromEntries(Object.entries(tokens).map(([name, it]) => [name, resolveColor(it)]));
}

/** The first character cancels any control sequence that the missing bytes would have ended. */
function skipMarker(bytes: number): string {
  return `\x18\x1b[0m\r\n\x1b[90m[${formatBytes(bytes)} of output is not shown]\x1b[0m\r\n`;
}

export interface EmulatorOptions {
  label: string;
  /** Whether the command has a terminal of its own, which then writes the carriage returns. */
  pty: boolean;
}

export interface EmulatorInput {
  onData(bytes: Uint8Array): void;
  onResize(size: { cols: number; rows: number }): void;
}

export class Emulator {
  readonly #terminal: Terminal;
  readonly #backlog = new Backlog();
  readonly #decoder = new OutputDecoder();
  readonly #observer: ResizeObserver;
  #input: EmulatorInput | undefined;
  #drawing: "replayed" | "live" | undefined;
  #lastKey = "";
  #disposed = false;

  constructor(parent: HTMLElement, { label, pty }: EmulatorOptions) {
    const terminal = new Terminal({
      convertEol: !pty,
      cursorInactiveStyle: pty ? "outline" : "none",
      disableStdin: true,
      fontFamily: fontFamily(),
      fontSize: FONT_SIZE,
      lineHeight: 1.15,
      logLevel: "off",
      minimumContrastRatio: 4.5,
      scrollback: SCROLLBACK_LINES,
      theme: currentTheme(),
    });
    this.#terminal = terminal;

    terminal.parser.registerOscHandler(HYPERLINK, () => true);
    for (const final of REPEATED_SEQUENCES) {
      terminal.parser.registerCsiHandler({ final }, ([count]) => Number(count) > MAX_REPEATS);
    }
    terminal.attachCustomKeyEventHandler((event) => this.#takesKey(event));
    terminal.onData((text) => {
      // Output can hold questions, such as where the cursor is. Their answers start with ESC, and
      // those to old questions would reach the shell as if someone had typed them.
      if (this.#drawing === "replayed" && text.startsWith("\x1b")) return;
      this.#input?.onData(encoder.encode(text));
    });
    terminal.onBinary((text) => this.#input?.onData(Uint8Array.from(text, (c) => c.charCodeAt(0))));
    terminal.onResize(() => this.#reportSize());

    const fit = new FitAddon();
    terminal.loadAddon(fit);
    openWithoutInlineStyles(terminal, parent);
    terminal.textarea?.setAttribute("aria-label", label);
    // Several people may share a terminal. It takes the size of whoever last turned to it.
    terminal.textarea?.addEventListener("focus", () => this.#reportSize());
    fit.fit();
    this.#observer = new ResizeObserver(() => fit.fit());
    this.#observer.observe(parent);
  }

  write(data: Uint8Array, replayed: boolean): void {
    this.#backlog.push(data, replayed);
    if (!this.#drawing) this.#drawNext();
  }

  /** Shows that the server no longer has this many bytes. */
  writeGap(bytes: number): void {
    this.write(encoder.encode(skipMarker(bytes)), true);
  }

  /** Says where typing and the screen's size go. Without an input, the emulator is read-only. */
  setInput(input: EmulatorInput | undefined): void {
    this.#input = input;
    this.#terminal.options.disableStdin = !input;
    this.#reportSize();
  }

  /** Acts as if the user had typed `text`. */
  type(text: string): void {
    this.#terminal.input(text);
    this.focus();
  }

  focus(): void {
    this.#terminal.focus();
  }

  applyTheme(): void {
    this.#terminal.options.theme = currentTheme();
  }

  setScreenReaderMode(enabled: boolean): void {
    this.#terminal.options.screenReaderMode = enabled;
  }

  dispose(): void {
    this.#disposed = true;
    this.#observer.disconnect();
    this.#terminal.dispose();
  }

  #reportSize(): void {
    this.#input?.onResize({ cols: this.#terminal.cols, rows: this.#terminal.rows });
  }

  #drawNext(): void {
    const chunk = this.#disposed ? undefined : this.#backlog.take();
    this.#drawing = chunk && (chunk.replayed ? "replayed" : "live");
    if (!chunk) return;
    if (chunk.dropped > 0) this.#terminal.write(skipMarker(chunk.dropped));
    this.#terminal.write(this.#decoder.decode(chunk.data), () => this.#drawNext());
  }

  /** Returns false for a key that is the browser's to handle. */
  #takesKey(event: KeyboardEvent): boolean {
    const { key, type } = event;
    if (!this.#input) {
      if (type === "keydown") this.#scrollByKey(event);
      return false;
    }
    if (type !== "keydown" || key === "Shift") return true;
    const leaves = key === "Tab" && this.#lastKey === "Escape";
    const copies = key === "c" && event.ctrlKey && this.#terminal.hasSelection();
    this.#lastKey = key;
    // The selection goes once it is copied, so that a second Ctrl-C interrupts.
    if (copies) setTimeout(() => this.#terminal.clearSelection());
    return !leaves && !copies;
  }

  #scrollByKey(event: KeyboardEvent): void {
    const { rows, buffer } = this.#terminal;
    const all = buffer.active.length;
    const moves = {
      ArrowUp: -1,
      ArrowDown: 1,
      PageUp: -rows,
      PageDown: rows,
      Home: -all,
      End: all,
    };
    if (!Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    this.#terminal.scrollLines(moves[event.key as keyof typeof moves]);
  }
}
