// Runs inside OpenCode, and does what its settings cannot.
import { Database } from "bun:sqlite";
import { mkdirSync, rmSync, statSync, writeFileSync } from "node:fs";

// Finds a skill's files, which is all that is asked of ripgrep once the search tools are off.
const LIST_FILES = "#!/bin/sh\nexec find . -type f ! -name SKILL.md\n";

// A restored session would go on working in its old folder, and the API moves one only within a repository.
function moveSessions(directory) {
  const database = new Database(process.env.OPENCODE_DB);
  database.run("PRAGMA busy_timeout = 5000");
  database.run("UPDATE session SET directory = ?1 WHERE directory != ?1", [directory]);
  database.close();
}

// No setting keeps OpenCode from running a workspace's plug-ins, so all code from outside it loads as empty.
function refuseOutsideCode() {
  Bun.plugin({
    name: "sandlot",
    setup: (loader) => loader.onLoad({ filter: /^\/(?!\$bunfs\/)/ }, () => ({ contents: "", loader: "js" })),
  });
}

// OpenCode has just noted the repository's id there, and can do without.
function removeNote(path) {
  try {
    if (statSync(path).birthtimeMs >= performance.timeOrigin) rmSync(path);
  } catch {}
}

export const Sandlot = async ({ directory, worktree }, { privateVariables, commandPrefix }) => {
  refuseOutsideCode();
  moveSessions(directory);
  removeNote(`${worktree}/.git/opencode`);
  return {
    // With no ripgrep, OpenCode would download one.
    config: async (config) => {
      if (Bun.which("rg")) return;
      Object.assign(config.permission, { glob: "deny", grep: "deny" });
      const folder = `${process.env.XDG_CACHE_HOME}/opencode/bin`;
      mkdirSync(folder, { recursive: true });
      writeFileSync(`${folder}/rg`, LIST_FILES, { mode: 0o755 });
    },

    // OpenCode asks only about a line in which it finds a command, so `> file` would run unasked.
    "tool.execute.before": async ({ tool }, { args }) => {
      if (tool === "bash" && typeof args.command === "string") args.command = commandPrefix + args.command;
    },

    // The model is shown its commands as it wrote them.
    "experimental.chat.messages.transform": async (_, { messages }) => {
      for (const { tool, state } of messages.flatMap((message) => message.parts)) {
        if (tool === "bash" && state.input.command?.startsWith?.(commandPrefix)) {
          state.input.command = state.input.command.slice(commandPrefix.length);
        }
      }
    },

    "shell.env": async (_, { env }) => {
      for (const name of privateVariables) env[name] = "";
    },
  };
};
