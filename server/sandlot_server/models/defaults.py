"""The model of a session that names none, and the efforts at which a model can call tools."""

import re
from collections.abc import Mapping

from sandlot_server.config import Api
from sandlot_server.errors import InvalidArgument

# Claude Code and Codex have defaults of their own. A test checks these against the list of retired models.
DEFAULT_MODELS: Mapping[Api, str] = {
    "anthropic-messages": "claude-sonnet-5-5",
    "openai-responses": "gpt-6.1-sol",
    "openai-chat": "gpt-6.1-terra",  # unlike the one above, it can stop reasoning, and so call tools here
    "gemini": "gemini-3.8-flash",
}
NO_REASONING = "none"

# Over Chat Completions, OpenAI refuses a request to these that has both tools and reasoning.
_TOOLS_OR_REASONING = re.compile(r"gpt-(5\.[4-9]|[6-9])(?!.*-pro)")
_ALWAYS_REASONING = re.compile(r"gpt-(6[.\d]*-astra|6\.\d+-sol)")


def effort_for(api: Api, model: str, effort: str) -> str:
    """What to send for a session's effort, which may be empty. Raises if no request with tools would do."""
    if api != "openai-chat" or not _TOOLS_OR_REASONING.match(model):
        return effort
    if _ALWAYS_REASONING.match(model):
        remedy = f"use a model that can stop reasoning, such as {DEFAULT_MODELS[api]}"
    elif effort not in ("", "off", NO_REASONING):
        remedy = "leave `effort` out"
    else:
        return NO_REASONING
    raise InvalidArgument(
        "INCOMPATIBLE_ENDPOINT",
        f"On the API openai-chat, {model[:100]} cannot call tools while it reasons. "
        f'Give the endpoint api = "openai-responses", or {remedy}.',
    )
