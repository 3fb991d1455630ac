"""A turn's one end: its children, requests and items close, and then the files and the memory are saved."""

from msgspec.structs import replace

from sandlot import v1 as pb
from sandlot_server.sessions.machine import budget, effects, inputs, notes, requests, slot, steering
from sandlot_server.sessions.machine.state import COMPLETED, Phase, Turn
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.sessions.machine.turn import refusals


def closing(t: Transition, turn: Turn) -> None:
    if not turn.resource.HasField("finish_time"):
        turn.resource.finish_time.FromNanoseconds(t.now.wall_ns)
    assert turn.outcome
    if turn.delegate_calls:  # its children end first, and count
        if t.state.unloading and not (t.state.agent or turn.has_linked_child):  # the next server ends them
            slot.release(t)
        return
    requests.cancel(t, lambda request: request.resource.turn_id == turn.id, reply=True)
    steering.close(t, turn, pb.Item.CANCELLED, lambda _: True)
    t.state.held = []
    t.writes.append(effects.CloseItems(turn.id, turn.outcome.stop_reason))
    if turn.prompted and turn.resource.compact:
        refusals.after_compaction(t, turn)
    elif turn.refusal or turn.as_text:
        t.run(turn, effects.ReadItems())
        return
    turn.enter(Phase.SAVING)


def items_read(t: Transition, turn: Turn, items: inputs.ItemsRead) -> None:
    if turn.phase is Phase.DIAGNOSING:
        refusals.try_as_text(t, turn, items)
    else:
        refusals.after_refusal(t, turn, items.of_turn)
        turn.enter(Phase.SAVING)


def saving(t: Transition, turn: Turn) -> None:
    t.run(turn, effects.Save())


def saved(t: Transition, turn: Turn, saved: inputs.Saved) -> None:
    assert turn.outcome
    note, resource = t.state.note, turn.resource
    if saved.snapshot:
        snapshot = replace(saved.snapshot, conversation=note.conversation)
        t.writes.append(effects.Note(notes.snapshot_note(turn.id), notes.encode(snapshot)))
        note.latest_snapshot, note.ahead_of_snapshot, note.has_mid_turn_snapshot = turn.id, False, False
        t.save_note()
    resource.file_changes.extend(saved.file_changes)
    resource.truncated.extend(saved.cuts)
    if message := saved.last_message:
        resource.output_text = message.agent_message.text
        for mark in message.truncated:
            resource.truncated.add(
                field="output_text", content_id=mark.content_id, size_bytes=mark.size_bytes
            )
    if turn.outcome == COMPLETED:
        resource.output_json = turn.output_json
    if turn.check_result:
        resource.check_result.CopyFrom(turn.check_result)
    budget.end_turn(t, turn, saved.still_working)
    t.end_turn(resource, turn.outcome)
    t.state.session.last_stop_reason = resource.stop_reason
    t.state.turn = None
