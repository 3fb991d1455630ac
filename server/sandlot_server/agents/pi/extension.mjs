// Runs inside Pi. It sets up the session's model and MCP servers, asks Sandlot before every tool call, and
// adds tools for questions and to-do lists.
import { readFile, stat } from "node:fs/promises";
import {
  createEditToolDefinition,
  createWriteToolDefinition,
  generateUnifiedPatch,
} from "@earendil-works/pi-coding-agent";

// The settings hold the key, so they leave the environment before any command can inherit it.
const settings = (globalThis.sandlotSettings ??= JSON.parse(process.env.SANDLOT_PI_SETTINGS));
delete process.env.SANDLOT_PI_SETTINGS;

export default function (pi) {
  for (const [name, provider] of Object.entries(settings.providers)) pi.registerProvider(name, provider);
  for (const [name, server] of Object.entries(settings.mcpServers)) pi.registerMcpServer(name, server);

  pi.registerTool({
    ...settings.questionTool,
    async execute(toolCallId, input, _signal, _onUpdate, ctx) {
      return result((await askSandlot(ctx, { kind: "question", toolCallId, input })) ?? "Not answered.");
    },
  });
  pi.registerTool({ ...settings.todoTool, execute: async () => result("The list is updated.") });

  pi.on("tool_call", async ({ toolCallId, toolName, input }, ctx) => {
    if (toolName === settings.questionTool.name || toolName === settings.todoTool.name) return;
    const preview = await previewOf(toolName, input, ctx.cwd);
    const reply = await askSandlot(ctx, { kind: "permission", toolCallId, toolName, input, ...preview });
    if (reply !== "allow") return { block: true, reason: reply ?? "The call was cancelled." };
  });
}

function result(text) {
  return { content: [{ type: "text", text }], details: {} };
}

// A dialog has no field for data, so the request travels as its title.
function askSandlot(ctx, request) {
  return ctx.ui.input(JSON.stringify(request), "", { signal: ctx.signal });
}

// Pi's own tools are run without writing, since only they know what a path or an edit comes to.
async function previewOf(toolName, input, cwd) {
  if (!["read", "write", "edit"].includes(toolName)) return {};
  const { path } = await dryRun(createWriteToolDefinition, { path: input.path, content: "" }, cwd);
  if (toolName === "read") return { path };
  const found = await stat(path).catch(() => undefined);
  try {
    if (found && !found.isFile()) return { path };
    const before = found ? await readFile(path, "utf8") : "";
    const after = toolName === "write" ? input : await dryRun(createEditToolDefinition, input, cwd);
    const patch = before.includes("\0") ? "" : generateUnifiedPatch(path, before, after.content);
    return { path, added: !found, patch };
  } catch {
    return { path }; // the real call tells the model what is wrong
  }
}

async function dryRun(createTool, input, cwd) {
  let written;
  const operations = {
    readFile,
    access: async () => {},
    mkdir: async () => {},
    writeFile: async (path, content) => void (written = { path, content }),
  };
  await createTool(cwd, { operations }).execute("preview", input);
  return written;
}
