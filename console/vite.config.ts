import { fileURLToPath } from "node:url";
import react from "@vitejs/plugin-react";
import { defineConfig } from "vite";
import headers from "./headers.json" with { type: "json" };
import { sizeBudget } from "./size-budget.ts";

// `npm run dev` and `npm run preview` pass the API's requests on to a running gateway.
const gateway = new URL(process.env.COPPICE_URL ?? "http://127.0.0.1:7878");
const ports = `${gateway.protocol}//*.localhost:${gateway.port}`;

export default defineConfig({
  base: "/console/",
  plugins: [react(), sizeBudget(300 * 1024)],
  resolve: {
    alias: {
      "@coppice/sdk": fileURLToPath(new URL("../sdk/typescript/src/index.ts", import.meta.url)),
    },
  },
  build: {
    // The styles need `light-dark()`, nesting and popovers.
    target: ["chrome123", "firefox128", "safari17.5"],
    assetsInlineLimit: 0,
    modulePreload: { polyfill: false },
    reportCompressedSize: false,
    license: { fileName: "licenses.txt" },
  },
  server: {
    proxy: {
      "/v1": {
        target: gateway.origin,
        changeOrigin: true,
        // A stream that the gateway cuts, as when its key is revoked, must break for the page too.
        configure: (proxy) =>
          proxy.on("proxyRes", (upstream, _, response) =>
            upstream.on("error", () => response.destroy()),
          ),
      },
    },
  },
  preview: {
    headers: Object.fromEntries(
      Object.entries(headers).map(([name, value]) => [name, value.replace("{ports}", ports)]),
    ),
  },
});
