"""Makes the model of an endpoint. Only that vendor's SDK is imported."""

from typing import Any, cast

from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from sandlot_server.agents.builtin.protocol import Start


def model_for(start: Start) -> Model:
    """The SDKs' own retries are off, since nobody would see them."""
    settings: dict[str, Any] = {"thinking": start.effort} if start.effort else {}
    if start.api == "anthropic-messages":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        anthropic = AsyncAnthropic(api_key=start.api_key, base_url=start.base_url, max_retries=0)
        settings["anthropic_cache"] = True
        return AnthropicModel(
            start.model,
            provider=AnthropicProvider(anthropic_client=anthropic),
            settings=cast(ModelSettings, settings),
        )
    if start.api == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        google = GoogleProvider(api_key=start.api_key, base_url=start.base_url)
        return GoogleModel(start.model, provider=google, settings=cast(ModelSettings, settings))

    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    openai = AsyncOpenAI(api_key=start.api_key, base_url=start.base_url, max_retries=0)
    provider = OpenAIProvider(openai_client=openai)
    if start.api == "openai-chat":
        return OpenAIChatModel(start.model, provider=provider, settings=cast(ModelSettings, settings))
    settings["openai_store"] = False  # the history is ours, and goes on with any provider
    return OpenAIResponsesModel(start.model, provider=provider, settings=cast(ModelSettings, settings))
