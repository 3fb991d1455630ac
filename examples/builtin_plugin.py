"""A plug-in for the builtin agent: a hook, an error handler, a tool and another strategy."""

import datetime

from pydantic_ai import ModelResponse, TextPart, ToolFailed
from pydantic_ai.capabilities import Hooks


async def refuse_sudo(ctx, *, call, tool_def, args):
    if args.get("command", "").startswith("sudo"):
        raise ToolFailed("Nobody is root here.")
    return args


async def apologise(ctx, *, request_context, error):
    if getattr(error, "status_code", None) != 402:
        raise error
    return ModelResponse([TextPart("The account has no credit left.")])


def today() -> str:
    """Today's date."""
    return datetime.date.today().isoformat()


async def work_then_review(run, prompt):
    await run(prompt)
    await run("Review your work, and say what is still missing.", tools=False)


def setup(plugin):
    plugin.capabilities.append(Hooks(before_tool_execute=refuse_sudo, model_request_error=apologise))
    plugin.tools.append(today)
    plugin.strategy = work_then_review
