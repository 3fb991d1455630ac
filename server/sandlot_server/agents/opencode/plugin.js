// Runs inside OpenCode, and does what its settings cannot.
import { Database } from "bun:sqlite";
import { mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from "node:fs";
import "./background_jobs.cjs";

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

// A trusted workspace may forbid more, but what it allows is still for Sandlot to decide.
function asking(rules) {
  if (typeof rules !== "object") return rules === "allow" ? "ask" : rules;
  return Object.fromEntries(Object.entries(rules).map(([name, rule]) => [name, asking(rule)]));
}

export const Sandlot = async ({ client, directory, worktree }, options) => {
  const { privateVariables, commandPrefix, trusted, permissions, systemPrompt } = options;
  if (!trusted) refuseOutsideCode();
  moveSessions(directory);
  removeNote(`${worktree}/.git/opencode`);
  return {
    config: async (config) => {
      config.instructions = []; // a workspace's own could name any file or URL
      config.permission = { ...permissions, ...asking(config.permission), ...permissions };
      for (const agent of Object.values(config.agent)) agent.permission &&= asking(agent.permission);
      // With no ripgrep, OpenCode would download one.
      if (Bun.which("rg")) return;
      Object.assign(config.permission, { glob: "deny", grep: "deny" });
      const folder = `${process.env.XDG_CACHE_HOME}/opencode/bin`;
      mkdirSync(folder, { recursive: true });
      writeFileSync(`${folder}/rg`, LIST_FILES, { mode: 0o755 });
    },

    // Not as a file of instructions, whose path it would take for a pattern.
    "experimental.chat.system.transform": async (_, { system }) => {
      const text = readFileSync(systemPrompt, "utf8");
      if (text) system.push(text);
    },

    // OpenCode asks only about a line in which it finds a command, so `> file` would run unasked.
    "tool.execute.before": async ({ tool }, { args }) => {
      if (tool === "bash" && typeof args.command === "string") args.command = commandPrefix + args.command;
    },

    // To a file that is read it adds the instructions in that file's folders, wherever their links lead.
    "tool.execute.after": async ({ tool }, result) => {
      if (tool !== "read" || !result.metadata?.loaded?.length) return;
      const end = result.output.indexOf("\n</content>\n\n<system-reminder>");
      if (end >= 0) result.output = `${result.output.slice(0, end)}\n</content>`;
      result.metadata.loaded = [];
    },

    // The model is shown its commands as it wrote them.
    "experimental.chat.messages.transform": async (_, { messages }) => {
      for (const { tool, state } of messages.flatMap((message) => message.parts)) {
        if (tool === "bash" && state.input.command?.startsWith?.(commandPrefix)) {
          state.input.command = state.input.command.slice(commandPrefix.length);
        }
      }
    },

    // After a compaction it tells the model to continue, and that reply would replace a finished answer.
    "experimental.compaction.autocontinue": async ({ sessionID }, output) => {
      const { data } = await client.session.messages({ path: { id: sessionID } });
      const has = ({ parts }, type) => parts.some((part) => part.type === type);
      const last = data.findLast((message) => message.info.summary !== true && !has(message, "compaction"));
      if (["stop", "length"].includes(last.info.finish) && !has(last, "tool")) output.enabled = false;
    },

    "shell.env": async (_, { env }) => {
      for (const name of privateVariables) env[name] = "";
    },
  };
};
