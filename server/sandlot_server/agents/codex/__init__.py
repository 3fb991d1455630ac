"""OpenAI's Codex, through `codex app-server`."""

from sandlot import v1 as pb
from sandlot_server.agents.codex.launch import launch
from sandlot_server.agents.codex.translator import CodexTranslator
from sandlot_server.agents.contract import Adapter, Feature, NpmPackage, RepositoryUse

ADAPTER = Adapter(
    id="codex",
    title="Codex",
    launch=launch,
    translator=CodexTranslator,
    native=frozenset(
        {
            Feature.TEXT_DELTAS,
            Feature.REASONING,
            Feature.PERMISSIONS,
            Feature.INTERRUPT,
            Feature.RESUME,
            Feature.USAGE,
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
    asks_about=frozenset({pb.ToolCall.COMMAND, pb.ToolCall.EDIT, pb.ToolCall.MCP}),
    package=NpmPackage("@openai/codex", "0.177.3-{platform}-{arch}", "vendor/*/bin/codex"),
    apis=("openai-responses",),
    default_endpoint="openai",
    state_paths=(".codex/sessions",),
    skills_path=".agents/skills",
    login_paths=(".codex/auth.json",),
    repository=RepositoryUse(
        instructions=("AGENTS.override.md", "AGENTS.md"),
        reads_itself=(),
        settings=(".codex", ".agents/skills"),
        texts=(".codex/rules/*.rules",),
    ),
    note=(
        "Codex's own sandbox is off. It reads files with commands, which ask; web search (of cached pages) "
        "and viewing an image do not. A changed system prompt is "
        "added to the conversation, which keeps the old one."
    ),
)
