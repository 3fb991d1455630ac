"""Any agent that speaks version 1 of the Agent Client Protocol. A preset subclasses its translator."""

from sandlot import v1 as pb
from sandlot_server.agents.acp.launch import launch
from sandlot_server.agents.acp.translator import AcpTranslator
from sandlot_server.agents.contract import Adapter, Feature

ADAPTER = Adapter(
    id="acp",
    title="ACP agent",
    launch=launch,
    translator=AcpTranslator,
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
            Feature.IMAGES,
            Feature.MODEL,
            Feature.EFFORT,
            Feature.LIST_MODELS,
            Feature.MCP_STDIO,
            Feature.MCP_HTTP,
        }
    ),
    asks_about=frozenset(pb.ToolCall.Category.values()) - {pb.ToolCall.CATEGORY_UNSPECIFIED},
    verified=False,
    note=(
        "The features are those of the protocol. A setting that this agent turns out to lack fails its start "
        "or its turn. It is put in a mode in which it asks, if it has one. If it runs a call unasked that a "
        "DENY or ASK rule or plan mode covers, the turn is stopped."
    ),
)
