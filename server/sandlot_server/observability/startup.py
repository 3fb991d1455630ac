"""Starts what the config file asks for, and imports nothing else."""

import dataclasses
from contextlib import AsyncExitStack
from pathlib import Path

from sandlot_server.config import Config
from sandlot_server.config.messages import mistake
from sandlot_server.sessions.driver.services import Services


async def observed(stack: AsyncExitStack, services: Services, config: Config, path: Path) -> Services:
    """The services, with telemetry and webhooks attached for as long as the stack is open."""
    if config.telemetry:
        if not (config.telemetry.otlp_endpoint or config.telemetry.prometheus):
            raise mistake(path, "telemetry", "it would go nowhere. Set otlp_endpoint, prometheus or both.")
        try:
            from sandlot_server.observability.telemetry.exporting import open_telemetry

            telemetry = stack.enter_context(open_telemetry(config.telemetry, path))
        except ImportError:
            raise mistake(
                path, "telemetry", "it needs an extra. Run: pip install 'sandlot[telemetry]'"
            ) from None
        services = dataclasses.replace(services, telemetry=telemetry)
    if config.webhooks:
        from sandlot_server.observability.webhooks.outbox import open_webhooks

        webhooks = open_webhooks(config.webhooks, path, services.store, services.environ)
        services = dataclasses.replace(services, outbox=await stack.enter_async_context(webhooks))
    return services
