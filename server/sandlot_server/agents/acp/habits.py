"""What widely used ACP agents say or take in `_meta`, where the protocol has no field."""

from sandlot_server.agents.acp.fields import table, text
from sandlot_server.agents.contract import Json


def session_options(initialized: Json, trust_workspace: bool) -> Json:
    """Further params for opening a session."""
    if not text(table(initialized.get("agentInfo")).get("name")).endswith(
        ("claude-agent-acp", "claude-code-acp")
    ):
        return {}
    # In any mode it reads and runs what it takes to be safe, and obeys the workspace's own allow rules.
    options: Json = {"settings": {"permissions": {"ask": ["*"]}, "disableAllHooks": not trust_workspace}}
    if not trust_workspace:
        options |= {"settingSources": ["user"], "strictMcpConfig": True}
    return {"_meta": {"claudeCode": {"options": options}}}


def banner(opened: Json) -> str:
    """A greeting that pi-acp sends as a message of the model's, just after it has opened a session."""
    return text(table(table(opened.get("_meta")).get("piAcp")).get("startupInfo"))


def tool_name(meta: Json) -> str:
    return text(table(meta.get("claudeCode")).get("toolName"), meta.get("toolName"))
