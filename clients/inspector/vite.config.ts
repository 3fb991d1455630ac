import { defineConfig } from "vite";

export default defineConfig({
  base: "/ui/",
  resolve: { tsconfigPaths: true },
  server: {
    // For `npm run dev`, beside a `sandlot serve`.
    proxy: {
      "^/(sandlot\\.v1\\.|v1/|openapi\\.json)": {
        target: `http://${process.env.SANDLOT_HTTP || "127.0.0.1:7461"}`,
        changeOrigin: false,
      },
    },
  },
  build: {
    outDir: "../../server/sandlot_server/gateway/ui",
    emptyOutDir: true,
    target: ["chrome123", "firefox124", "safari17.5"],
    modulePreload: { polyfill: false },
    cssCodeSplit: false,
    reportCompressedSize: false,
    license: { fileName: "licenses.txt" },
    rolldownOptions: {
      onLog: (level, log, report) => void (log.code === "MODULE_LEVEL_DIRECTIVE" || report(level, log)), // "use client"
      // The bundle is committed: fixed names, and the libraries apart, keep each change to it small.
      output: {
        entryFileNames: "app.js",
        chunkFileNames: "[name].js",
        assetFileNames: "app[extname]",
        codeSplitting: {
          groups: [
            { name: "xterm", test: /node_modules\/@xterm\/.*js$/ },
            { name: "syntax", test: /node_modules\/(highlight\.js|lowlight|devlop)/ },
            { name: "libraries", test: /node_modules\/(?!@xterm|lucide|highlight\.js|lowlight|devlop)/ },
          ],
        },
      },
    },
  },
});
