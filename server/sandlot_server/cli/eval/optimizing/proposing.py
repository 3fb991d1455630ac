"""Asks a model, in a session of its own, for better instructions and examples."""

import json
from contextlib import suppress
from typing import Any, NamedTuple, Self

import anyio

import sandlot
from sandlot import aio
from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition

_TASK = (
    "Improve a coding agent's instructions and examples. Below are the present ones, and trials that ran "
    "with them. Work out from the failures what the agent lacked, and state that as rules that also "
    "hold for tasks that you have not seen. Keep what works. Do not copy an expected answer. Use no tools."
)
_TEXT = {"type": "string", "minLength": 1, "maxLength": 10_000}
_EXAMPLE = {
    "type": "object",
    "properties": {"prompt": _TEXT, "answer": _TEXT},
    "required": ["prompt", "answer"],
    "additionalProperties": False,
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "instructions": _TEXT | {"maxLength": 50_000},
        "examples": {"type": "array", "items": _EXAMPLE},
    },
    "required": ["instructions", "examples"],
}
_BUDGET = {"max_working_time": 600}


class Candidate(NamedTuple):
    instructions: str
    examples: list[dict[str, str]]

    @classmethod
    def of(cls, profile: pb.Profile) -> Self:
        examples = [{"prompt": each.prompt, "answer": each.answer} for each in profile.examples]
        return cls(profile.session.system_prompt, examples)

    @classmethod
    def from_texts(cls, texts: dict[str, str]) -> Self:
        return cls(texts["instructions"], json.loads(texts["examples"]))

    def as_texts(self) -> dict[str, str]:
        return {"instructions": self.instructions, "examples": json.dumps(self.examples)}


async def propose(
    client: aio.Client, like: pb.Session, present: Candidate, trials: Any
) -> tuple[Candidate, float]:
    """Also returns the cost. Of `like` it takes only the agent and the model: the rest is for another job."""
    base = (await client.profile(like.profile)).session if like.profile else pb.Session()
    same_agent = like.agent in ("", base.agent)
    choice: dict[str, Any] = {
        name: getattr(like, name) or (getattr(base, name) if same_agent else "")
        for name in ("agent", "endpoint", "model")
    }
    session = await client.create_session(
        **choice, secrets=like.secrets, permission_policy={"default_action": "DENY"}
    )
    try:
        material = json.dumps({**present._asdict(), "trials": trials}, indent=1, ensure_ascii=False)
        run = await session.run(
            f"{_TASK}\n\n{material}", output_schema=_SCHEMA, budget=_BUDGET, on_question=lambda _: None
        )
        turn = await run.result()
    finally:
        with anyio.CancelScope(shield=True), suppress(sandlot.SandlotError):
            await session.delete()
    if not turn.output_json:
        raise FailedPrecondition(
            "AGENT_FAILED", f"The model made no proposal. {turn.error.message} Try --proposer."
        )
    value = json.loads(turn.output_json)
    return Candidate(value["instructions"], value["examples"]), turn.usage.cost_usd
