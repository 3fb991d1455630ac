"""The content blocks of Anthropic's Messages API, which Claude Code and Amp both print as `stream-json`."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json, Prompt


def user_line(prompt: Prompt) -> Json:
    content: list[Json] = [
        {
            "type": "image",
            "source": {"type": "base64", "media_type": image.media_type, "data": image.base64},
        }
        for image in prompt.images
    ]
    content.append({"type": "text", "text": prompt.text})
    return {"type": "user", "message": {"role": "user", "content": content}}


def blocks_of(content: str | list[Json] | None) -> list[Json]:
    """The content of a message or of a tool result, where a string stands for one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def prose_item(block_type: str, text: str = "") -> pb.Item:
    """The item of a `text` or a `thinking` block. Each holds its text under the name of its type."""
    if block_type == "thinking":
        return pb.Item(reasoning=pb.Reasoning(text=text))
    return pb.Item(agent_message=pb.AgentMessage(text=text))


def result_text(tool_result: Json) -> str:
    return "\n".join(
        block["text"] if block["type"] == "text" else f"[{block['type']}]"
        for block in blocks_of(tool_result.get("content"))
    )


def usage_of(usage: Json) -> pb.Usage:
    """Anthropic counts cached tokens apart from the other input."""
    cached = usage.get("cache_read_input_tokens") or 0
    fresh = (usage.get("input_tokens") or 0) + (usage.get("cache_creation_input_tokens") or 0)
    return pb.Usage(
        input_tokens=fresh + cached, cached_input_tokens=cached, output_tokens=usage.get("output_tokens") or 0
    )
