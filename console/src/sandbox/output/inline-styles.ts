/**
 * Lets xterm.js run under a content security policy that forbids inline styles.
 *
 * The policy blocks `<style>` elements and `style` attributes, and xterm.js makes both. It allows
 * the same rules when a script sets them through the CSS object model, so that is where they go.
 */

import type { Terminal } from "@xterm/xterm";

/** Stands in for `<style>`. Its text is a style sheet of the document while it is attached. */
class ConstructedStyle extends HTMLElement {
  readonly #sheet = new CSSStyleSheet();

  override get textContent(): string {
    return "";
  }

  override set textContent(rules: string) {
    this.#sheet.replaceSync(rules);
  }

  connectedCallback(): void {
    document.adoptedStyleSheets = [...document.adoptedStyleSheets, this.#sheet];
  }

  disconnectedCallback(): void {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((it) => it !== this.#sheet);
  }
}
customElements.define("constructed-style", ConstructedStyle);

// xterm.js colours its spans by their attribute. For any other span the effect is the same too.
HTMLSpanElement.prototype.setAttribute = function (name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
};

function createElement(tag: string): HTMLElement {
  if (tag === "style") return new ConstructedStyle();
  return Document.prototype.createElement.call(document, tag);
}

/**
 * Use this in place of `terminal.open(parent)`, which makes all of a terminal's `<style>` elements.
 * The option `documentOverride` would be neater, but parts of xterm.js ignore it.
 */
export function openWithoutInlineStyles(terminal: Terminal, parent: HTMLElement): void {
  Object.assign(document, { createElement });
  try {
    terminal.open(parent);
  } finally {
    Reflect.deleteProperty(document, "createElement");
  }
}
