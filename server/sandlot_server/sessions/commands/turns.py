"""Commands on a session's turns and requests. A retry of any of them is safe."""

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import AlreadyExists, FailedPrecondition, InvalidArgument, ResourceExhausted
from sandlot_server.sessions.driver import attachments
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.sessions.log.ids import chosen_id
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.reading.content import whole_text
from sandlot_server.sessions.reading.queries import get_resource, get_turn
from sandlot_server.sessions.state import CANCELLED, end_turn
from sandlot_server.settings import validation
from sandlot_server.store.contract import Kind

MAX_TOOL_OUTPUT_BYTES = 512 << 10


async def create_turn(registry: Registry, live: LiveSession, turn: pb.Turn) -> pb.Turn:
    state, services = live.state, registry.services
    validation.drop_output_fields(turn)
    may_be_retry, turn.id = bool(turn.id), chosen_id(turn.id, "turn")
    note = notes.TurnNote(services.vault.fingerprint(turn))
    if may_be_retry and await services.store.get_resource(state.session.id, Kind.TURN, turn.id):
        earlier = await notes.load(services.store, state.session.id, notes.turn_note(turn.id), notes.TurnNote)
        if earlier is None or earlier.fingerprint != note.fingerprint:
            raise AlreadyExists("TURN_EXISTS", f"There is already another turn {turn.id!r}. Use another id.")
        return await get_turn(services.store, state.session.id, turn.id)

    if state.session.HasField("check") and not turn.compact:
        turn.check.CopyFrom(laid_over(state.session.check, turn.check))
    validation.settle_turn(state.adapter, turn)
    if state.log.masker.text(turn.check.command) != turn.check.command:
        raise InvalidArgument("SECRET_IN_SETTINGS", "check.command holds a secret. Refer to it as $NAME.")
    prompt = turn.prompt if turn.compact else services.profiles.prompt_for(state.session, turn)
    await services.store.check_room()
    await attachments.check(state, turn)
    if turn.fail_if_busy and (state.running or state.queue):
        raise FailedPrecondition(
            "SESSION_BUSY", "Another turn is running. Wait for it, or leave fail_if_busy out."
        )
    if len(state.queue) >= (limit := services.limits.max_queued_turns):
        raise ResourceExhausted(
            "QUEUE_FULL", f"{limit} turns are queued (limits.max_queued_turns). Wait for one, or cancel one."
        )
    if not live.is_active:
        registry.check_capacity()

    attachments.store(state, turn)
    if state.log.masker.text(turn.prompt) != prompt:
        note.sealed_prompt = services.vault.seal(prompt.encode())
    turn.session_id, turn.state = state.session.id, pb.Turn.QUEUED
    turn.create_time.GetCurrentTime()
    state.log.note(notes.turn_note(turn.id), notes.encode(note))
    logged = state.log.emit(turn.id, turn_queued=turn).turn_queued
    # A copy of the logged form, so that a long prompt waits in the store and not in memory.
    state.queue.append(pb.Turn.FromString(logged.SerializeToString()))
    live.agent.refresh()
    return logged


async def cancel_turn(live: LiveSession, turn_id: str) -> pb.Turn:
    state = live.state
    if state.turn_id == turn_id:
        state.stop_turn(CANCELLED)
    for turn in [turn for turn in state.queue if turn.id == turn_id]:
        state.queue.remove(turn)
        end_turn(state, turn, CANCELLED)
    await state.log.committed()
    return await get_turn(state.services.store, state.session.id, turn_id)


async def steer_turn(live: LiveSession, request: pb.SteerTurnRequest) -> pb.Item:
    state, store = live.state, live.state.services.store
    validation.check_prompt(request.prompt)
    item_id = chosen_id(request.id, "item")
    if earlier := await store.get_resource(state.session.id, Kind.ITEM, item_id):
        item = earlier.latest.item_completed
        text = await whole_text(
            store, state.session.id, item.user_message.text, item.truncated, "user_message.text"
        )
        if item.turn_id != request.turn_id or text != state.log.masker.text(request.prompt):
            raise AlreadyExists("ITEM_EXISTS", f"There is already another item {item_id!r}. Use another id.")
        return item
    # The turn's own prompt comes first in the transcript.
    await state.changed.until(lambda: not state.running or state.running.announced or live.closed)
    running = state.running
    if running is None or running.turn.id != request.turn_id or running.stop or running.closing:
        await get_turn(store, state.session.id, request.turn_id)
        raise FailedPrecondition(
            "TURN_NOT_RUNNING", "Only a running turn can be steered. Use CreateTurn instead."
        )
    if running.turn.compact:
        raise FailedPrecondition(
            "TURN_NOT_RUNNING", "A compaction cannot be steered. Use CreateTurn instead."
        )
    running.steering.append(request.prompt)
    message = pb.UserMessage(text=request.prompt)
    return state.items.add_whole(request.turn_id, pb.Item(id=item_id, user_message=message))


async def resolve_permission_request(
    live: LiveSession, request: pb.ResolvePermissionRequestRequest, caller: str
) -> pb.PermissionRequest:
    state, kind = live.state, pb.PermissionRequest
    if not request.decision or request.decision not in kind.Decision.values():
        raise InvalidArgument(
            "BAD_DECISION", f"decision must be one of {', '.join(kind.Decision.keys()[1:])}."
        )
    live.agent.requests.resolve(request.id, request.decision, request.message, caller)
    await state.log.committed()
    result: pb.PermissionRequest = await get_resource(
        state.services.store, state.session.id, Kind.PERMISSION_REQUEST, request.id
    )
    if result.state != kind.RESOLVED:
        raise _closed("permission request", kind.State.Name(result.state))
    if result.decision != request.decision:
        raise _answered("permission request", f"as {kind.Decision.Name(result.decision)}")
    return result


async def answer_question(live: LiveSession, request: pb.AnswerQuestionRequest, caller: str) -> pb.Question:
    state = live.state
    if bool(request.answers) == request.decline:
        raise InvalidArgument("BAD_ANSWER", "Give either `answers` or `decline`.")
    was_pending = request.id in live.agent.requests.pending
    live.agent.requests.answer(request.id, request.answers, caller)
    await state.log.committed()
    result: pb.Question = await get_resource(
        state.services.store, state.session.id, Kind.QUESTION, request.id
    )
    if result.state not in (pb.Question.ANSWERED, pb.Question.DECLINED):
        raise _closed("question", pb.Question.State.Name(result.state))
    state.log.masker.message(request)
    if not was_pending and list(result.answers) != list(request.answers):
        raise _answered("question", "differently")
    return result


async def answer_tool_request(
    live: LiveSession, request: pb.AnswerToolRequestRequest, caller: str
) -> pb.ToolRequest:
    state = live.state
    if len(request.output.encode()) > MAX_TOOL_OUTPUT_BYTES:
        raise InvalidArgument(
            "OUTPUT_TOO_LARGE", "A tool's output may take 512 KiB. Shorten it, or put it in a file."
        )
    was_pending = request.id in live.agent.requests.pending
    live.agent.requests.answer_tool(request.id, request.output, request.is_error, caller)
    await state.log.committed()
    result: pb.ToolRequest = await get_resource(
        state.services.store, state.session.id, Kind.TOOL_REQUEST, request.id
    )
    if result.state != pb.ToolRequest.ANSWERED:
        raise _closed("tool request", pb.ToolRequest.State.Name(result.state))
    if not was_pending:
        output = await whole_text(
            state.services.store, state.session.id, result.output, result.truncated, "output"
        )
        if (output, result.is_error) != (state.log.masker.text(request.output), request.is_error):
            raise _answered("tool request", "differently")
    return result


def _closed(what: str, state: str) -> FailedPrecondition:
    return FailedPrecondition(
        "REQUEST_CLOSED", f"The {what} is {state}, and the agent no longer waits for it."
    )


def _answered(what: str, how: str) -> FailedPrecondition:
    return FailedPrecondition(
        "ALREADY_ANSWERED", f"The {what} was already answered {how}. The first answer wins."
    )
