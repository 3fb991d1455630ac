"""Amp, through `--stream-json`, one process a turn. Its threads and its models live on Amp's own service."""

from sandlot import v1 as pb
from sandlot_server.agents.amp.launch import launch
from sandlot_server.agents.amp.translator import AmpTranslator
from sandlot_server.agents.contract import Adapter, Feature, NpmPackage, RepositoryUse

ADAPTER = Adapter(
    id="amp",
    title="Amp",
    launch=launch,
    translator=AmpTranslator,
    native=frozenset(
        {
            Feature.REASONING,
            Feature.PERMISSIONS,
            Feature.RESUME,
            Feature.USAGE,
            Feature.SUBAGENTS,
            Feature.SYSTEM_PROMPT,
            Feature.EFFORT,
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
    package=NpmPackage("@ampcode/cli-{platform}-{arch}", "0.0.1790142911-g7618fb", "amp"),
    key_variable="AMP_API_KEY",
    key_refused="Invalid or missing API key",
    efforts=("low", "medium", "high", "ultra"),  # its modes, which also choose the model
    skills_path=".config/amp/skills",
    login_paths=(".local/share/amp/secrets.json",),
    repository=RepositoryUse(
        instructions=("AGENTS.md", "AGENT.md", "CLAUDE.md"),
        reads_itself=("AGENTS.md", "AGENT.md", "CLAUDE.md"),
        settings=(".amp", ".agents/skills", ".agents/commands", ".claude/skills"),
        commands=(".agents/commands",),
        always_loads_settings=True,
    ),
    one_turn_per_process=True,
    verified=False,
    note="Needs an Amp account, so whole turns are tested only on a stand-in. Threads are kept by Amp.",
)
