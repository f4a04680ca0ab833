import { defaultKeymap, history, historyKeymap, indentWithTab } from "@codemirror/commands";
import { HighlightStyle, StreamLanguage, syntaxHighlighting } from "@codemirror/language";
import { search, searchKeymap } from "@codemirror/search";
import { Compartment, EditorState, StateEffect, Transaction } from "@codemirror/state";
import { EditorView, highlightSpecialChars, keymap, lineNumbers } from "@codemirror/view";
import { tags } from "@lezer/highlight";
import { useEffect, useEffectEvent, useRef } from "react";
import { extensionOf } from "./content";
import { loadLanguage } from "./languages";

export interface EditorProps {
  path: string;
  text: string;
  readOnly: boolean;
  onChange: (text: string) => void;
  onSave: () => void;
}

const highlighting = HighlightStyle.define([
  { tag: [tags.keyword, tags.tagName], color: "var(--info)" },
  { tag: [tags.string, tags.regexp], color: "var(--success)" },
  { tag: [tags.number, tags.atom, tags.bool, tags.attributeName], color: "var(--warning)" },
  { tag: [tags.comment, tags.meta], color: "var(--muted)" },
  { tag: tags.definition(tags.variableName), fontWeight: "600" },
]);

const control = {
  border: "1px solid var(--border-strong)",
  borderRadius: "var(--radius)",
  background: "var(--surface)",
  color: "inherit",
  font: "inherit",
};

const theme = EditorView.theme({
  "&": { height: "max(20rem, 100dvh - 15rem)", fontSize: "var(--text-sm)" },
  "&.cm-focused": { outline: "none" },
  "&.cm-focused .cm-gutters": { boxShadow: "inset 2px 0 var(--accent)" },
  ".cm-scroller": {
    fontFamily: "var(--font-mono)",
    fontVariantLigatures: "none",
    lineHeight: "1.6",
  },
  ".cm-content": { padding: "10px 0", caretColor: "var(--text)" },
  ".cm-gutters": { border: "none", background: "var(--surface)", color: "var(--muted)" },
  ".cm-lineNumbers .cm-gutterElement": { minWidth: "44px", padding: "0 10px" },
  ".cm-specialChar": { color: "var(--danger)" },
  ".cm-searchMatch": { background: "var(--warning-soft)" },
  ".cm-searchMatch-selected": { outline: "1px solid var(--warning)" },
  ".cm-panels": { borderColor: "var(--border)", background: "var(--subtle)", color: "var(--text)" },
  ".cm-panel.cm-search [name=close]": { color: "inherit" },
  ".cm-button": control,
  ".cm-textfield": control,
});

const access = new Compartment();

/** By default the editor would turn every kind of line ending into one, and so change the file. */
function lineEndingOf(text: string): string {
  return text.includes("\r\n") && !/(?<!\r)\n/.test(text) ? "\r\n" : "\n";
}

/** Shows or edits text. It renders only the lines that are on the screen. */
export default function Editor({ path, text, readOnly, onChange, onSave }: EditorProps) {
  const host = useRef<HTMLDivElement>(null);
  const view = useRef<EditorView>(null);
  const changed = useEffectEvent(onChange);
  const save = useEffectEvent(() => {
    onSave();
    return true;
  });
  const lineEnding = useRef(lineEndingOf(text)).current;

  useEffect(() => {
    if (!host.current) return;
    // In a shadow root the editor uses constructed style sheets, which the page's policy allows.
    const root = host.current.shadowRoot ?? host.current.attachShadow({ mode: "open" });
    const editor = new EditorView({
      parent: root,
      root,
      extensions: [
        EditorState.lineSeparator.of(lineEnding),
        EditorView.clipboardInputFilter.of((pasted) => pasted.replace(/\r?\n/g, lineEnding)),
        EditorView.contentAttributes.of({ "aria-label": "The file's content", tabindex: "0" }),
        EditorView.updateListener.of(({ docChanged, transactions, state }) => {
          const typed = transactions.some((it) => !it.annotation(Transaction.remote));
          if (docChanged && typed) changed(state.sliceDoc());
        }),
        access.of([]),
        history(),
        highlightSpecialChars(),
        keymap.of([{ key: "Mod-s", run: () => save() }, indentWithTab]),
        keymap.of([...defaultKeymap, ...historyKeymap, ...searchKeymap]),
        lineNumbers(),
        search({ top: true }),
        syntaxHighlighting(highlighting),
        theme,
      ],
    });
    view.current = editor;
    loadLanguage(extensionOf(path)).then(
      (parser) =>
        parser &&
        editor.dispatch({ effects: StateEffect.appendConfig.of(StreamLanguage.define(parser)) }),
      // Without its parser, the text only lacks colours.
      () => {},
    );
    return () => editor.destroy();
  }, [path, lineEnding]);

  useEffect(() => {
    const editor = view.current;
    if (!editor || editor.state.sliceDoc() === text) return;
    editor.dispatch({
      changes: { from: 0, to: editor.state.doc.length, insert: text },
      annotations: [Transaction.remote.of(true), Transaction.addToHistory.of(false)],
    });
  }, [text]);

  useEffect(() => {
    view.current?.dispatch({ effects: access.reconfigure(EditorState.readOnly.of(readOnly)) });
  }, [readOnly]);

  return <div ref={host} />;
}
