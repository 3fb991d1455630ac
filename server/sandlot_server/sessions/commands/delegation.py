"""Carries out delegated tasks, each in a child session with one turn, and keeps parent and child in touch."""

from contextlib import suppress
from functools import partial

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import NotFound, SandlotError, Unavailable, shutting_down
from sandlot_server.sessions.commands import lifecycle, turns
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.machine import inputs
from sandlot_server.sessions.machine.state import DELEGATED_TURN, Link, Task
from sandlot_server.sessions.reading.content import payload_of
from sandlot_server.sessions.reading.queries import get_turn
from sandlot_server.settings.delegation import child_of, remaining, tightest
from sandlot_server.store.contract import Kind

_RETRY_SECONDS = 1


class Delegation:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def run_task(self, parent: Driver, task: Task) -> inputs.TaskEnded | inputs.TaskAsleep:
        """Until the child's turn has ended, or the child has paused and left memory. It can be run again."""
        registry, store, child_id = self._registry, parent.services.store, task.child_id
        try:
            if not await store.existing_sessions([child_id]):
                if task.aborted:
                    return inputs.TaskEnded(child_id, pb.Turn())
                session = _session_for(parent, task)
                await registry.exclusively(
                    child_id, lambda: lifecycle.start_session(registry, session, as_child=True)
                )
            parent.submit(inputs.ChildCreated(child_id))
            child = await registry.command(child_id, partial(self._link, parent, task))
            if not await child.turn_ended(DELEGATED_TURN):
                await child.gone.wait()
                is_parked = child.state.is_dormant and child.log.is_committed
                return inputs.TaskAsleep(child_id, Link.ASLEEP if is_parked else Link.NEEDED)
            await child.log.committed()
            turn = await get_turn(store, child_id, DELEGATED_TURN)
        except Unavailable:  # the next server, or this one in a while, takes it up
            await anyio.sleep(0 if parent.state.unloading else _RETRY_SECONDS)
            return inputs.TaskAsleep(child_id, Link.NEEDED)
        except SandlotError as error:
            turn = pb.Turn(stop_reason=pb.Turn.FAILED, error=pb.TurnError(message=error.message))
        finally:
            if linked := parent.children.pop(child_id, None):
                linked.parent = None
                linked.submit(inputs.Linked(False))
        with suppress(SandlotError):  # it was never made, or the server is stopping it anyway
            await registry.command(child_id, _suspend_if_idle)
        return inputs.TaskEnded(child_id, turn)

    async def wake_parent(self, child: Driver) -> inputs.ParentWoken | None:
        async def wake(parent: Driver) -> bool:
            parent.submit(inputs.ChildAwoke(child.id))
            tasks = parent.state.turn.tasks if parent.state.turn else []
            return any(task.child_id == child.id and task.is_running for task in tasks)

        while not child.state.unloading:
            try:
                return inputs.ParentWoken(
                    await self._registry.command(child.state.session.parent_session_id, wake)
                )
            except NotFound:
                return inputs.ParentWoken(False)
            except SandlotError:
                await anyio.sleep(_RETRY_SECONDS)
        return None

    async def _link(self, parent: Driver, task: Task, child: Driver) -> Driver:
        if parent.closed:
            raise shutting_down()
        child.parent, parent.children[child.id] = parent, child
        child.submit(inputs.Linked(True))
        await child.log.committed()
        copied = [
            each.child_request_id for each in parent.state.requests.values() if each.child_id == child.id
        ]
        for request_id in {*copied, *task.answers} - set(child.state.requests):  # closed while apart
            for kind in (Kind.PERMISSION_REQUEST, Kind.QUESTION, Kind.TOOL_REQUEST):
                if found := await child.services.store.get_resource(child.id, kind, request_id):
                    parent.submit(inputs.ChildRequest(child.id, payload_of(found.latest), frozenset()))
                    break
            else:
                parent.submit(inputs.ChildRequestLost(child.id, request_id))
        await turns.create_turn(
            self._registry, child, pb.Turn(id=DELEGATED_TURN, prompt=task.prompt), parent.state.meter.payer
        )
        if task.aborted:  # before the child could be told
            child.submit(inputs.CancelTurn(DELEGATED_TURN))
        return child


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
