"""Carries out one delegated task: a child session, and its one turn."""

from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sessions.commands import lifecycle, turns
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.machine import inputs
from sandlot_server.sessions.machine.state import DELEGATED_TURN, Task
from sandlot_server.sessions.reading.queries import get_turn
from sandlot_server.settings.delegation import child_of, remaining, tightest


async def run_task(registry: Registry, parent: Driver, task: Task) -> inputs.TaskEnded:
    async def begin(child: Driver) -> Driver:
        child.parent, parent.children[child.id] = parent, child
        await turns.create_turn(registry, child, pb.Turn(id=DELEGATED_TURN, prompt=task.prompt))
        if task.aborted or parent.closed:  # before the child could be told
            child.submit(inputs.CancelTurn(DELEGATED_TURN))
        return child

    try:
        session = _session_for(parent, task)
        await registry.exclusively(
            session.id, lambda: lifecycle.start_session(registry, session, as_child=True)
        )
        parent.submit(inputs.ChildCreated(task.child_id))
        await (await registry.command(task.child_id, begin)).turn_ended(DELEGATED_TURN)
        await registry.command(task.child_id, _suspend_if_idle)
        turn = await get_turn(registry.services.store, task.child_id, DELEGATED_TURN)
    except SandlotError as error:
        turn = pb.Turn(stop_reason=pb.Turn.FAILED, error=pb.TurnError(message=error.message))
        with suppress(SandlotError):  # it was never made, or the server is stopping it anyway
            await registry.command(task.child_id, _suspend_if_idle)
    finally:
        if child := parent.children.pop(task.child_id, None):
            child.parent = None
            child.submit(inputs.CancelTurn(DELEGATED_TURN))  # in case the parent has failed
    return inputs.TaskEnded(task.child_id, turn)


def _session_for(parent: Driver, task: Task) -> pb.Session:
    state = parent.state
    assert state.turn
    child = child_of(state.session, task.profile, parent.services.profiles)
    child.id = task.child_id
    child.secrets.update(parent.secrets())
    left = (
        remaining(state.turn.resource.budget, state.meter.turn),
        remaining(state.session.budget, state.meter.session),
    )
    child.budget.CopyFrom(tightest([child.budget, *left]))
    return child


async def _suspend_if_idle(child: Driver) -> None:
    if not child.state.is_busy:  # a caller may have given it a turn of its own
        await child.suspend()
