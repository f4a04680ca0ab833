/** Writes out the characters that would hide or reorder a guest's text, such as `\u202e`. */
export function escapeControls(text: string): string {
  return text.replace(/(?!\t)[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.charCodeAt(0).toString(16).padStart(4, "0");
    return { "\n": "\\n", "\r": "\\r" }[character] ?? `\\u${code}`;
  });
}
