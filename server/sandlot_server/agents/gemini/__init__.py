"""Gemini CLI, through its ACP mode."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Feature, NpmPackage, RepositoryUse
from sandlot_server.agents.gemini.launch import CHATS, launch
from sandlot_server.agents.gemini.translator import GeminiTranslator

ADAPTER = Adapter(
    id="gemini",
    title="Gemini CLI",
    launch=launch,
    translator=GeminiTranslator,
    native=frozenset(
        {
            Feature.TEXT_DELTAS,
            Feature.REASONING,
            Feature.PERMISSIONS,
            Feature.INTERRUPT,
            Feature.RESUME,
            Feature.USAGE,
            Feature.IMAGES,
            Feature.SYSTEM_PROMPT,
            Feature.MODEL,
            Feature.LIST_MODELS,
            Feature.MCP_STDIO,
            Feature.MCP_HTTP,
            Feature.SKILLS,
        }
    ),
    asks_about=frozenset(
        {pb.ToolCall.COMMAND, pb.ToolCall.EDIT, pb.ToolCall.READ, pb.ToolCall.WEB, pb.ToolCall.MCP}
    ),
    package=NpmPackage("@google/gemini-cli", "0.72.0", "bundle/gemini.js", node="20"),
    apis=("gemini",),
    default_endpoint="google",
    state_paths=(CHATS,),
    skills_path=".gemini/skills",
    login_paths=(".gemini/oauth_creds.json", ".gemini/google_accounts.json"),
    repository=RepositoryUse(
        instructions=("GEMINI.md", "AGENTS.md"),
        imports=True,
        reads_itself=(),
        commands=(".gemini/commands",),
        settings=(
            ".gemini/settings.json",
            ".gemini/.env",
            ".gemini/skills",
            ".gemini/commands",
            ".agents/skills",
        ),
    ),
    note=(
        "Its ACP mode shows neither a tool's arguments nor the text that a read returns, and does not "
        "pass the reason for a denial to the model."
    ),
)
