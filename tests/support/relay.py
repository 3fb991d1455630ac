from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock

from sandlot_server.models.relay.server import Relay


@asynccontextmanager
async def relay_into(sandbox, endpoint):
    """A relay with no session behind it. Gives the endpoint as an agent would see it."""
    listener = SimpleNamespace(admit=AsyncMock(return_value=True), hear=lambda _: None)
    async with Relay(endpoint, {}, listener, 0) as relay, sandbox.expose(relay.serve) as port:
        yield relay.seen_from_inside(port)
