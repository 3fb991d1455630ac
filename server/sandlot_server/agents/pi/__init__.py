"""Pi, through its RPC mode and an extension of ours."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Feature, NpmPackage, RepositoryUse
from sandlot_server.agents.pi.launch import AGENT_FOLDER, EFFORTS, SESSIONS, launch
from sandlot_server.agents.pi.translator import PiTranslator

ADAPTER = Adapter(
    id="pi",
    title="Pi",
    launch=launch,
    translator=PiTranslator,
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
    asks_about=frozenset({pb.ToolCall.COMMAND, pb.ToolCall.EDIT, pb.ToolCall.READ, pb.ToolCall.MCP}),
    package=NpmPackage("@earendil-works/pi-coding-agent", "1.10.0", "dist/bundle/cli.js", node="22.19"),
    apis=("anthropic-messages", "openai-responses", "gemini", "openai-chat"),
    default_endpoint="anthropic",
    efforts=EFFORTS,
    state_paths=(SESSIONS,),
    skills_path=f"{AGENT_FOLDER}/skills",
    login_paths=(f"{AGENT_FOLDER}/auth.json",),
    repository=RepositoryUse(
        instructions=("AGENTS.override.md", "AGENTS.md", "CLAUDE.md"),
        reads_itself=(),
        commands=(".pi/prompts",),
        settings=(".pi", ".agents/skills"),
    ),
    note=(
        "Permissions, questions and to-do lists come from an extension of Sandlot's. Pi takes a model that "
        "it does not know to have 128,000 tokens of context, and spells a dash in an MCP tool's name as an "
        "underscore."
    ),
)
