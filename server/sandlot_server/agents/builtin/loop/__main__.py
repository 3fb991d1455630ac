import asyncio
import gc
import sys
import traceback

import msgspec

from sandlot_server.agents.builtin.loop.link import Link
from sandlot_server.agents.builtin.protocol import Start
from sandlot_server.errors import SandlotError, first_cause


async def main() -> None:
    link = Link()
    start = msgspec.convert(await link.commands.get(), Start)
    gc.disable()  # loading the SDKs makes much that is never freed, and collecting meanwhile only takes time
    from sandlot_server.agents.builtin.loop.conversation import open_conversation

    async with open_conversation(link, start) as conversation:
        gc.freeze()
        gc.enable()
        await conversation.serve()


try:
    asyncio.run(main())
except Exception as error:
    # The last line of stderr is what the caller is shown, and a group's says nothing.
    cause = first_cause(error)
    if not isinstance(cause, SandlotError):
        traceback.print_exception(cause)
    sys.exit(str(cause) if isinstance(cause, SandlotError) else 1)
