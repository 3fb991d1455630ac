"""From the queue to an agent that is ready: the workspace, the route and the checkpoint."""

from sandlot import v1 as pb
from sandlot_server.sessions.machine import agent, budget, effects, inputs, memory, notes
from sandlot_server.sessions.machine.state import Phase, Route, Turn, failure
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.sessions.machine.turn import pausing, retrying
from sandlot_server.settings import choices


def begin(t: Transition) -> None:
    state, resource = t.state, t.state.queue.pop(0)
    resource.state = pb.Turn.RUNNING
    resource.start_time.FromNanoseconds(t.now.wall_ns)
    state.turn = Turn(resource, list(state.session.retry_policy.fallbacks))
    state.agent_wanted, state.suspending, state.background_stop = False, False, ""
    t.emit(resource.id, turn_started=resource)
    budget.begin_turn(t, state.turn)


def preparing(t: Transition, turn: Turn) -> None:
    t.run(turn, effects.Prepare())


def failed(t: Transition, turn: Turn, result: inputs.Failed) -> None:
    kind = pb.TurnError.STORAGE if result.error.reason == "DISK_FULL" else pb.TurnError.START_FAILED
    if not pausing.waits_for_workspace(t, turn, result):
        turn.close(failure(kind, result.error.message))


def postponed(t: Transition, turn: Turn, _: inputs.Postponed) -> None:
    turn.busy = False
    if turn.stop:
        turn.close(turn.stop)


def moved(t: Transition, turn: Turn, arrival: inputs.Moved) -> None:
    """Raises if the files are lost, and the turn does not allow for that."""
    session, note = t.state.session, t.state.note
    if (note.replica, note.workspace_remade_ns) == (arrival.replica, arrival.remade_ns):
        return
    is_remade = note.workspace_remade_ns != arrival.remade_ns > session.create_time.ToNanoseconds()
    if is_remade and not t.state.awaits_checkout:
        if not turn.resource.allow_empty_workspace:  # another session in the same sandbox has given them up
            raise arrival.if_lost
        _announce_loss(t, arrival.workspace)
    if note.replica not in ("", arrival.replica):
        # Whatever HOME this replica has for the session is from before the turns that ran elsewhere.
        if t.abilities.saves_memory:
            note.stale_home = True
        elif arrival.is_local:
            note.conversation.resume_token = ""
    if session.sandbox.workspace != arrival.workspace:
        session.sandbox.workspace = arrival.workspace
        session.cwd = session.sandbox.mount_path or arrival.workspace
        t.settings_changed = True
    note.replica, note.workspace_remade_ns = arrival.replica, arrival.remade_ns
    t.save_note()


def prepared(t: Transition, turn: Turn, result: inputs.Prepared) -> None:
    resource = turn.resource
    if result.workspace == "gone":
        _announce_loss(t, t.state.session.cwd)
    if turn.resume_by_ns:
        pausing.resume(t, turn)
    if turn.rewind_point is None:
        message = pb.UserMessage(
            text=result.prompt, attachments=resource.attachments, generated=resource.compact
        )
        t.add_item(user_message=message)
        turn.rewind_point = memory.restore_point(t.state)
        way_back = [Route(pb.AgentChoice())] if t.state.session.HasField("own_choice") else []
        turn.routes = [] if resource.compact else [*result.routes, *way_back]
    turn.enter(Phase.ROUTING if result.workspace == "same" else Phase.REPAIRING)


def repairing(t: Transition, turn: Turn) -> None:
    """The sandbox's processes and mounts are tied to the folder that it was started on."""
    if t.state.agent:
        agent.stop(t)
    else:
        t.run(turn, effects.Repair())


def repaired(t: Transition, turn: Turn, _: inputs.Repaired) -> None:
    if not turn.resume_phase:
        turn.outcome = None  # an agent that could not start may now be able to
    turn.enter(Phase.ROUTING)


def routing(t: Transition, turn: Turn) -> None:
    if turn.routes and not turn.stop:
        t.run(turn, effects.Vet(turn.routes[0].choice))
    else:
        turn.enter(Phase.CHECKPOINTING)


def vetted(t: Transition, turn: Turn, result: inputs.Vetted) -> None:
    turn.busy, described = False, choices.describe(result.choice)
    if result.refusal:
        t.notice(pb.Notice.WARNING, f"{described} is passed over. {result.refusal}")
    if turn.phase is Phase.FALLING_BACK:
        retrying.fall_back(t, turn, None if result.refusal else result.choice)
        return
    route = turn.routes.pop(0)
    if not result.refusal:
        chosen = f"routes[{route.number}] chose the profile {route.profile}:" if route.profile else "Back to"
        t.notice(pb.Notice.ROUTE, f"{chosen} {described}.", profile=route.profile, choice=result.choice)
        turn.routes, turn.routed_to = [], route.profile
        retrying.switch(t, turn, result.choice)


def checkpointing(t: Transition, turn: Turn) -> None:
    """A turn that resumes has its checkpoint, and only needs its workspace watched again."""
    turn.earlier = turn.earlier or memory.restore_point(t.state)
    needs_agent = turn.resume_phase in (None, Phase.STARTING)
    if needs_agent and not (t.state.agent or turn.stop or turn.outcome or t.state.unloading):
        agent.start(t)  # so that it starts during the checkpoint
    t.run(turn, effects.Checkpoint())


def checkpointed(t: Transition, turn: Turn, result: inputs.Checkpointed) -> None:
    assert turn.rewind_point
    if turn.resume_phase is None:
        turn.rewind_point.checkpoint = result.checkpoint
        t.writes.append(effects.Note(notes.before_note(turn.id), notes.encode(turn.rewind_point)))
    turn.enter(turn.resume_phase or Phase.STARTING)
    turn.resume_phase = None


def starting(t: Transition, turn: Turn) -> None:
    if turn.stop:
        turn.close(turn.stop)
    elif turn.outcome:  # the agent could not start
        retrying.after_failure(t, turn, turn.outcome)
    elif t.state.agent is None:
        agent.start(t)
    elif t.state.agent.ready:
        turn.enter(Phase.COMPOSING)


def _announce_loss(t: Transition, workspace: str) -> None:
    message = f"The workspace is gone. The session goes on in {workspace}, which is empty or has older files."
    t.notice(pb.Notice.WORKSPACE_LOST, message)
