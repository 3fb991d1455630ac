"""Gives one prompt to two agents at once, with asyncio. Needs no key: the model is scripted."""

import asyncio

import sandlot.aio


async def ask(client: sandlot.aio.Client, agent: str, prompt: str) -> None:
    session = await client.create_session(agent=agent, endpoint="scripted")
    run = await session.run(prompt)
    turn = await run.result()
    print(f"{agent}: {turn.output_text} ({turn.usage.output_tokens} tokens)")


async def main() -> None:
    async with sandlot.aio.embedded() as client:
        await asyncio.gather(*(ask(client, agent, "SAY Hello.") for agent in ("claude", "codex")))


asyncio.run(main())
