"""OpenCode, through the HTTP server of `opencode serve`. Its ACP mode hangs when a sub-agent asks."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Feature, NpmPackage, RepositoryUse
from sandlot_server.agents.opencode.launch import DATABASE, PROVIDERS, launch
from sandlot_server.agents.opencode.translator import OpenCodeTranslator

ADAPTER = Adapter(
    id="opencode",
    title="OpenCode",
    launch=launch,
    translator=OpenCodeTranslator,
    native=frozenset(
        {
            Feature.TEXT_DELTAS,
            Feature.REASONING,
            Feature.PERMISSIONS,
            Feature.INTERRUPT,
            Feature.RESUME,
            Feature.USAGE,
            Feature.COST,
            Feature.QUESTIONS,
            Feature.TODOS,
            Feature.SUBAGENTS,
            Feature.STEERING,
            Feature.IMAGES,
            Feature.SYSTEM_PROMPT,
            Feature.MODEL,
            Feature.EFFORT,
            Feature.LIST_MODELS,
            Feature.MCP_STDIO,
            Feature.MCP_HTTP,
            Feature.SKILLS,
        }
    ),
    asks_about=frozenset(
        {
            pb.ToolCall.COMMAND,
            pb.ToolCall.EDIT,
            pb.ToolCall.READ,
            pb.ToolCall.WEB,
            pb.ToolCall.MCP,
            pb.ToolCall.SUBAGENT,
            pb.ToolCall.OTHER,
        }
    ),
    package=NpmPackage("opencode-{platform}-{arch}{baseline}{libc}", "1.19.5", "bin/opencode"),
    apis=tuple(PROVIDERS),
    default_endpoint="anthropic",
    state_paths=(DATABASE, f"{DATABASE}-wal"),
    state_rights={
        DATABASE: (
            """UPDATE session SET permission = NULL WHERE EXISTS (
                 SELECT 1 FROM json_tree(permission) WHERE key = 'action' AND value <> 'deny')""",
            "DELETE FROM permission",
        )
    },
    skills_path=".config/opencode/skills",
    login_paths=(".local/share/opencode/auth.json",),
    repository=RepositoryUse(
        instructions=("AGENTS.md", "CLAUDE.md"),
        reads_itself=(),
        commands=(".opencode/command", ".opencode/commands"),
        settings=("opencode.json", "opencode.jsonc", ".opencode", ".claude/skills", ".agents/skills"),
    ),
    note="Its glob and grep tools are offered only where ripgrep (rg) is on PATH.",
)
