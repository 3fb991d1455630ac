"""The client for asyncio: the same names as in `sandlot`, with `await`, `async for` and `async with`."""

from sandlot._async import Client, Process, Run, Sandbox, Session, Tls, connect, embedded, inside, tool

__all__ = ["Client", "Process", "Run", "Sandbox", "Session", "Tls", "connect", "embedded", "inside", "tool"]
