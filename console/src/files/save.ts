/** Long enough for the browser to have begun reading the blob. */
const KEEP_URL_MS = 60_000;

/** Hands a guest's bytes to the browser as a download, under a type that it never shows as a page. */
export function saveBlob(blob: Blob, name: string): void {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob.slice(0, blob.size, "application/octet-stream"));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), KEEP_URL_MS);
}
