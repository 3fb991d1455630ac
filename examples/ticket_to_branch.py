"""Turns each ticket into a branch: ticket_to_branch.py GIT_URL TICKETS.json [ENDPOINT]

TICKETS.json maps ids to texts. Every call carries the ticket's id, so after a restart of this program or of
the server, each ticket goes on where it was, and none is done twice.
"""

import asyncio
import json
import sys
from pathlib import Path

from sandlot import SandlotError, aio
from sandlot import v1 as pb

POLICY = {"rules": [{"category": "EDIT", "action": "ALLOW"}, {"category": "READ", "action": "ALLOW"}]}
reviewer = asyncio.Lock()


async def ask(ticket: str, request: pb.PermissionRequest) -> bool:
    """A service would post this to the ticket, or to a chat."""
    async with reviewer:
        print(f"{ticket} wants to run {request.tool_call.command.line or request.title!r} [y/N]", flush=True)
        return (await asyncio.to_thread(sys.stdin.readline)).strip() == "y"


async def resolve(client: aio.Client, ticket: str, text: str, endpoint: str) -> None:
    try:
        session = await client.create_session(
            "claude", id=ticket, environment="tickets", endpoint=endpoint, permission_policy=POLICY
        )
        run = await session.run(text, id="fix", check="make test", on_permission=lambda it: ask(ticket, it))
        turn = await run.result()
        if turn.stop_reason == turn.COMPLETED:
            push = await session.push(f"sandlot/{ticket}", message=f"Resolve {ticket}")
            print(f"{ticket} is on {push.branch} at {push.commit}")
        else:
            print(f"{ticket} failed: {turn.error.message}")
    except SandlotError as error:
        print(f"{ticket} failed: {error.message}")


async def main(git_url: str, tickets_file: str, endpoint: str = "") -> None:
    tickets = json.loads(await asyncio.to_thread(Path(tickets_file).read_bytes))
    async with aio.connect() as client:
        await client.create_environment("tickets", git_url=git_url, setup="make setup")
        await asyncio.gather(*(resolve(client, *ticket, endpoint) for ticket in tickets.items()))


asyncio.run(main(*sys.argv[1:]))
