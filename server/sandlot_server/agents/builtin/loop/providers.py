"""Makes the model of an endpoint. Only that vendor's SDK is imported."""

from typing import Any

from pydantic_ai.models import Model

from sandlot_server.agents.builtin.protocol import Start
from sandlot_server.models.defaults import NO_REASONING
from sandlot_server.models.endpoint import MODEL_CALL_SECONDS


def model_for(start: Start) -> Model:
    """The SDKs' own retries are off, since the relay makes them."""
    settings: dict[str, Any] = {"timeout": MODEL_CALL_SECONDS}
    options: dict[str, Any] = {"settings": settings}
    if start.effort == NO_REASONING:
        settings["openai_reasoning_effort"] = NO_REASONING
    elif start.effort:
        settings["thinking"] = start.effort
        options["profile"] = {"supports_thinking": True}  # or it is dropped for a model that is not known to
    if start.api == "anthropic-messages":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        anthropic = AsyncAnthropic(api_key=start.api_key, base_url=start.base_url, max_retries=0)
        settings["anthropic_cache"] = True
        return AnthropicModel(start.model, provider=AnthropicProvider(anthropic_client=anthropic), **options)
    if start.api == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        google = GoogleProvider(api_key=start.api_key, base_url=start.base_url)
        return GoogleModel(start.model, provider=google, **options)

    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    openai = AsyncOpenAI(api_key=start.api_key, base_url=start.base_url, max_retries=0)
    provider = OpenAIProvider(openai_client=openai)
    if start.api == "openai-chat":
        return OpenAIChatModel(start.model, provider=provider, **options)
    settings["openai_store"] = False  # the history is ours, and goes on with any provider
    return OpenAIResponsesModel(start.model, provider=provider, **options)
