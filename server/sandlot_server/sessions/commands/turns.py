"""Commands on a session's turns and requests. A retry of any of them is safe."""

from typing import TypeVar

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import AlreadyExists, FailedPrecondition, InvalidArgument
from sandlot_server.sessions.driver import attachments
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.log.ids import chosen_id
from sandlot_server.sessions.machine import inputs, notes, session
from sandlot_server.sessions.reading.content import load_note, payload_of, whole_text
from sandlot_server.sessions.reading.queries import get_resource, get_turn
from sandlot_server.settings import structured_output, validation
from sandlot_server.settings.profiles import examples
from sandlot_server.store.contract import Kind

R = TypeVar("R")

MAX_TOOL_OUTPUT_BYTES = 512 << 10
_MAX_NAME_CHARS = 256


async def create_turn(registry: Registry, driver: Driver, turn: pb.Turn, payer: str) -> pb.Turn:
    state, services = driver.state, registry.services
    validation.drop_output_fields(turn)
    may_be_retry, turn.id = bool(turn.id), chosen_id(turn.id, "turn")
    validation.check_prompt(turn.prompt)
    note = notes.TurnNote(await anyio.to_thread.run_sync(services.vault.fingerprint, turn))
    if may_be_retry and await services.store.get_resource(driver.id, Kind.TURN, turn.id):
        earlier = await load_note(services.store, driver.id, notes.turn_note(turn.id), notes.TurnNote)
        if earlier is None or earlier.fingerprint != note.fingerprint:
            raise AlreadyExists("TURN_EXISTS", f"There is already another turn {turn.id!r}. Use another id.")
        return await get_turn(services.store, driver.id, turn.id)

    turn.created_by = payer
    if state.session.HasField("check") and not turn.compact:
        turn.check.CopyFrom(laid_over(state.session.check, turn.check))
    validation.validate_turn(driver.adapter, turn)
    if driver.log.masker.text(turn.check.command) != turn.check.command:
        raise InvalidArgument("SECRET_IN_SETTINGS", "check.command holds a secret. Refer to it as $NAME.")
    prompt = turn.prompt if turn.compact else services.profiles.prompt_for(state.session, turn)
    validation.check_prompt(prompt)
    if turn.output_schema_json:
        await structured_output.check_schemas({"output_schema_json": turn.output_schema_json})
    await services.store.check_room()
    contents = await attachments.check(driver, turn)
    if not state.is_busy:
        await registry.slots.require_free(driver.id, driver)
    session.require_room(state, turn, services.limits)  # before any of its content is kept
    driver.log.keep_all(contents)
    if driver.log.masker.text(turn.prompt) != prompt:
        note.sealed_prompt = services.vault.seal(prompt.encode())
    driver.log.mask_and_cut(
        event := pb.Event(turn_queued=turn)
    )  # a long prompt waits in the store, not in memory
    driver.hold_queue_for_rewinds()
    return driver.submit(inputs.QueueTurn(event.turn_queued, note))[0].turn_queued


async def cancel_turn(driver: Driver, turn_id: str) -> pb.Turn:
    driver.submit(inputs.CancelTurn(turn_id))
    await driver.log.committed()
    return await get_turn(driver.services.store, driver.id, turn_id)


async def mark_turn(driver: Driver, request: pb.MarkTurnRequest) -> None:
    turn = await get_turn(driver.services.store, driver.id, request.turn_id)
    await examples.mark(driver.services.store, driver.state.session, turn, remove=request.remove)


async def steer_turn(driver: Driver, request: pb.SteerTurnRequest) -> pb.Item:
    store = driver.services.store
    validation.check_prompt(request.prompt)
    item_id = chosen_id(request.id, "item")
    if earlier := await store.get_resource(driver.id, Kind.ITEM, item_id):
        item: pb.Item = payload_of(earlier.latest)
        text = await whole_text(store, driver.id, item.user_message.text, item.truncated, "user_message.text")
        if item.turn_id != request.turn_id or text != driver.log.masker.text(request.prompt):
            raise AlreadyExists("ITEM_EXISTS", f"There is already another item {item_id!r}. Use another id.")
        return item
    if driver.state.awaits_checkout:
        raise FailedPrecondition("WORKSPACE_NOT_READY", "The agent has not begun. Wait, or queue a turn.")
    await driver.prompt_logged()  # the turn's own prompt comes first in the transcript
    if driver.state.turn_id != request.turn_id:
        await get_turn(store, driver.id, request.turn_id)
    return driver.submit(inputs.Steer(request.turn_id, item_id, request.prompt))[0].item_started


async def resolve_permission_request(
    driver: Driver, request: pb.ResolvePermissionRequestRequest, caller: str
) -> pb.PermissionRequest:
    kind = pb.PermissionRequest
    if not request.decision or request.decision not in kind.Decision.values():
        raise InvalidArgument(
            "BAD_DECISION", f"decision must be one of {', '.join(kind.Decision.keys()[1:])}."
        )
    answer = kind(state=kind.RESOLVED, decision=request.decision, message=request.message)
    answer.decider, answer.decided_by, answer.on_behalf_of = kind.CALLER, caller, request.on_behalf_of
    answer.updated_input_json = _checked_correction(request)
    if len(request.on_behalf_of) > _MAX_NAME_CHARS or not request.on_behalf_of.isprintable():
        raise InvalidArgument(
            "BAD_DECISION", f"on_behalf_of must be one line of up to {_MAX_NAME_CHARS} characters."
        )
    result, is_first = await _answer(driver, Kind.PERMISSION_REQUEST, request.id, answer)
    if result.state != kind.RESOLVED:
        raise _closed("permission request", kind.State.Name(result.state))
    if result.decision != request.decision:
        raise _answered("permission request", f"as {kind.Decision.Name(result.decision)}")
    if not is_first and result.updated_input_json != driver.log.masker.text(answer.updated_input_json):
        raise _answered("permission request", "with another input")
    return result


def _checked_correction(request: pb.ResolvePermissionRequestRequest) -> str:
    if not (text := request.updated_input_json.removeprefix("\ufeff")):
        return ""
    if request.decision != pb.PermissionRequest.ALLOW_ONCE:
        raise InvalidArgument(
            "BAD_DECISION", "updated_input_json goes only with ALLOW_ONCE. Change one of them."
        )
    try:
        if len(text.encode()) > MAX_TOOL_OUTPUT_BYTES:
            raise ValueError("it is over 512 KiB")
        msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            "BAD_DECISION", f"updated_input_json must be a JSON object, the call's whole input: {error}."
        ) from None
    return text


async def answer_question(driver: Driver, request: pb.AnswerQuestionRequest, caller: str) -> pb.Question:
    if bool(request.answers) == request.decline:
        raise InvalidArgument("BAD_ANSWER", "Give either `answers` or `decline`.")
    state = pb.Question.DECLINED if request.decline else pb.Question.ANSWERED
    answer = pb.Question(state=state, answers=request.answers, answered_by=caller)
    result, is_first = await _answer(driver, Kind.QUESTION, request.id, answer)
    if result.state not in (pb.Question.ANSWERED, pb.Question.DECLINED):
        raise _closed("question", pb.Question.State.Name(result.state))
    driver.log.masker.message(request)
    if not is_first and list(result.answers) != list(request.answers):
        raise _answered("question", "differently")
    return result


async def answer_tool_request(
    driver: Driver, request: pb.AnswerToolRequestRequest, caller: str
) -> pb.ToolRequest:
    if len(request.output.encode()) > MAX_TOOL_OUTPUT_BYTES:
        raise InvalidArgument(
            "OUTPUT_TOO_LARGE", "A tool's output may take 512 KiB. Shorten it, or put it in a file."
        )
    answer = pb.ToolRequest(
        state=pb.ToolRequest.ANSWERED, output=request.output, is_error=request.is_error, answered_by=caller
    )
    result, is_first = await _answer(driver, Kind.TOOL_REQUEST, request.id, answer)
    if result.state != pb.ToolRequest.ANSWERED:
        raise _closed("tool request", pb.ToolRequest.State.Name(result.state))
    if not is_first:
        output = await whole_text(driver.services.store, driver.id, result.output, result.truncated, "output")
        if (output, result.is_error) != (driver.log.masker.text(request.output), request.is_error):
            raise _answered("tool request", "differently")
    return result


async def _answer(driver: Driver, kind: Kind, request_id: str, answer: R) -> tuple[R, bool]:
    """The request as it now stands, and whether this answer is the one that closed it."""
    is_first = request_id in driver.state.requests
    driver.submit(inputs.Answer(request_id, answer))
    await driver.log.committed()
    return await get_resource(driver.services.store, driver.id, kind, request_id), is_first


def _closed(what: str, state: str) -> FailedPrecondition:
    return FailedPrecondition(
        "REQUEST_CLOSED", f"The {what} is {state}, and the agent no longer waits for it."
    )


def _answered(what: str, how: str) -> FailedPrecondition:
    return FailedPrecondition(
        "ALREADY_ANSWERED", f"The {what} was already answered {how}. The first answer wins."
    )
