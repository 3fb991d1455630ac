"""Claude Code, through its `stream-json` protocol."""

from sandlot import v1 as pb
from sandlot_server.agents.claude.launch import launch
from sandlot_server.agents.claude.translator import ClaudeTranslator
from sandlot_server.agents.contract import Adapter, Feature, NpmPackage, RepositoryUse

ADAPTER = Adapter(
    id="claude",
    title="Claude Code",
    launch=launch,
    translator=ClaudeTranslator,
    native=frozenset(Feature) - {Feature.FILES, Feature.STRUCTURED_OUTPUT, Feature.FORK},
    asks_about=frozenset(pb.ToolCall.Category.values()) - {pb.ToolCall.CATEGORY_UNSPECIFIED},
    package=NpmPackage("@anthropic-ai/claude-code-{platform}-{arch}{libc}", "2.1.358", "claude"),
    apis=("anthropic-messages",),
    default_endpoint="anthropic",
    efforts=("low", "medium", "high", "xhigh", "max"),
    state_paths=(".claude/projects", ".claude/plans"),
    skills_path=".claude/skills",
    login_paths=(".claude/.credentials.json",),
    repository=RepositoryUse(
        instructions=("CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md"),
        more_instructions=(".claude/CLAUDE.md", "CLAUDE.local.md", ".claude/rules"),
        imports=True,
        reads_itself=(),
        commands=(".claude/commands",),
        settings=(
            ".mcp.json",
            ".claude/settings.json",
            ".claude/settings.local.json",
            ".claude/skills",
            ".claude/commands",
            ".claude/agents",
            ".claude/output-styles",
        ),
    ),
    corrects_calls=True,
)
