import { gzipSync } from "node:zlib";
import type { Plugin } from "vite";

/**
 * Fails the build if the first load is over `limit` bytes with gzip. That load is the page, and
 * every script, style sheet, font and image that the entry needs without a dynamic import.
 */
export function sizeBudget(limit: number): Plugin {
  return {
    name: "size-budget",
    generateBundle: {
      order: "post",
      handler(_, bundle) {
        const files = new Set(["index.html"]);
        for (const file of Object.values(bundle)) {
          if (file.type === "chunk" ? file.isEntry : /\.(woff2|svg)$/.test(file.fileName)) {
            files.add(file.fileName);
          }
        }
        let total = 0;
        // The loop also visits the names that it adds.
        for (const name of files) {
          const file = bundle[name] ?? this.error(`the build has no ${name}`);
          total += gzipSync(file.type === "chunk" ? file.code : file.source).length;
          if (file.type !== "chunk") continue;
          for (const needed of [...file.imports, ...(file.viteMetadata?.importedCss ?? [])]) {
            files.add(needed);
          }
        }
        const report = `the first load is ${Math.ceil(total / 1024)} KiB of at most ${limit / 1024}`;
        if (total >= limit) this.error(report);
        this.info(report);
      },
    },
  };
}
