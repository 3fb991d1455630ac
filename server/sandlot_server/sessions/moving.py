"""What a session must know before a turn if it has come from another replica. With one server, nothing."""

from sandlot import v1 as pb
from sandlot_server.sessions.state import SessionState


async def catch_up(state: SessionState) -> None:
    session, note, workspaces = state.session, state.note, state.services.workspaces
    arrival = await workspaces.arrive(session.sandbox_id)
    if arrival is None or (note.replica, note.workspace_remade_ns) == (arrival.replica, arrival.remade_ns):
        return
    if note.replica not in ("", arrival.replica):
        # Whatever HOME this replica has for the session is from before the turns that ran elsewhere.
        if state.adapter.state_paths:
            note.stale_home = True
        elif (await workspaces.provider(session.sandbox.provider)).local_workspace:
            note.conversation.resume_token = ""
    if note.workspace_remade_ns != arrival.remade_ns > session.create_time.ToNanoseconds():
        message = (
            "The session has moved to a replica that cannot reach its workspace. It goes on in "
            f"{arrival.workspace}, which is empty or holds older files. To keep files across replicas, use a "
            "cwd that all of them have, or a sandbox provider that runs elsewhere."
        )
        state.log.notice(state.turn_id, pb.Notice.WORKSPACE_LOST, message)
    if session.cwd != arrival.workspace:
        session.cwd = session.sandbox.workspace = arrival.workspace
        state.publish()
    note.replica, note.workspace_remade_ns = arrival.replica, arrival.remade_ns
    state.save_note()
