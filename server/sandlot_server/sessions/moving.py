"""Makes sure, before a turn, that the session still has its files: here, or after a move among replicas."""

from sandlot import v1 as pb
from sandlot_server.sessions.agent.slot import AgentSlot
from sandlot_server.sessions.state import SessionState
from sandlot_server.workspaces import folders
from sandlot_server.workspaces.manager import Arrival


async def catch_up(state: SessionState, agent: AgentSlot, *, even_empty: bool) -> None:
    session, workspaces = state.session, state.services.workspaces
    if arrival := await workspaces.arrive(session.sandbox_id, even_empty=even_empty):
        await _after_a_move(state, arrival, even_empty)
    if (found := await workspaces.find_workspace(session.sandbox_id)) == "same":
        return
    await agent.stop()
    if found == "gone":
        if not (even_empty and folders.is_made_by_server(session.cwd)):
            raise folders.gone(session.cwd)
        await workspaces.remake_workspace(session.sandbox_id)
        _announce_loss(state, session.cwd)
    await workspaces.suspend(session.sandbox_id)


async def _after_a_move(state: SessionState, arrival: Arrival, even_empty: bool) -> None:
    session, note = state.session, state.note
    if (note.replica, note.workspace_remade_ns) == (arrival.replica, arrival.remade_ns):
        return
    if note.workspace_remade_ns != arrival.remade_ns > session.create_time.ToNanoseconds():
        if not even_empty:  # another session in the same sandbox has given the files up
            raise folders.gone(session.cwd, "was left on another replica")
        _announce_loss(state, arrival.workspace)
    if note.replica not in ("", arrival.replica):
        # Whatever HOME this replica has for the session is from before the turns that ran elsewhere.
        if state.adapter.state_paths:
            note.stale_home = True
        elif (await state.services.workspaces.provider(session.sandbox.provider)).local_workspace:
            note.conversation.resume_token = ""
    if session.cwd != arrival.workspace:
        session.cwd = session.sandbox.workspace = arrival.workspace
        state.publish()
    note.replica, note.workspace_remade_ns = arrival.replica, arrival.remade_ns
    state.save_note()


def _announce_loss(state: SessionState, workspace: str) -> None:
    message = f"The workspace is gone. The session goes on in {workspace}, which is empty or has older files."
    state.log.notice(state.turn_id, pb.Notice.WORKSPACE_LOST, message)
