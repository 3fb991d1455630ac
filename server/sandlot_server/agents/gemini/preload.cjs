// Runs inside Gemini CLI before it starts. It must trust the workspace to start any MCP server, and no setting
// then keeps it from loading the workspace's files. So the calls with which it looks for them find nothing.
const fs = require("node:fs");
const { syncBuiltinESMExports } = require("node:module");

const { root, trusted, nodeOptions } = JSON.parse(process.env.SANDLOT_GEMINI_PRELOAD);
delete process.env.SANDLOT_GEMINI_PRELOAD;
if (nodeOptions) process.env.NODE_OPTIONS = nodeOptions;
else delete process.env.NODE_OPTIONS;

const isOurs = (path) => path.startsWith(`${process.env.HOME}/.gemini/`);
const isTrusted = (path) => trusted && path.startsWith(`${root}/`);

function hide(method, isHidden) {
  const original = fs.promises[method];
  fs.promises[method] = async (path, ...rest) => {
    if (typeof path === "string" && !isOurs(path) && isHidden(path)) {
      throw Object.assign(new Error(`ENOENT: no such file or directory, '${path}'`), { code: "ENOENT" });
    }
    return original(path, ...rest);
  };
}

// A trusted workspace's settings can give its instructions further names.
hide("access", (path) => path.endsWith("/GEMINI.md") || new Error().stack.includes("findUpwardGeminiFiles"));
hide("stat", (path) => /\/\.(gemini|agents)\/skills$/.test(path) && !isTrusted(path));
hide("readdir", (path) => path.endsWith("/.gemini/agents") && !isTrusted(path));

const { existsSync } = fs;
fs.existsSync = (path) => (!`${path}`.endsWith("/.gemini/.env") || isTrusted(`${path}`)) && existsSync(path);

syncBuiltinESMExports();
