"""Adds up what a session uses, and stops the work that a budget does not cover."""

import math
from collections.abc import Collection

from sandlot import v1 as pb
from sandlot_server.models.relay.calls import Ending
from sandlot_server.sessions.machine import effects, inputs, usage
from sandlot_server.sessions.machine.state import Allowance, Meter, State, Turn, failure
from sandlot_server.sessions.machine.transition import Transition

# The most working time that a crash can lose.
_STORE_SECONDS = 10
_STORE_SECONDS_UNDER_A_BUDGET = 1


def is_working(state: State) -> bool:
    return bool(state.turn) and state.session.state == pb.Session.RUNNING


def add_time(state: State, seconds: float) -> None:
    if is_working(state) and seconds > 0:
        for used in (state.meter.turn, state.meter.session, *_month(state.meter)):
            used.working_time.FromNanoseconds(used.working_time.ToNanoseconds() + round(seconds * 1e9))


def begin_turn(t: Transition, turn: Turn) -> None:
    meter = t.state.meter
    meter.turn, meter.unpriced_model, meter.unreported_by = pb.Usage(), None, ""
    meter.project, meter.payer, meter.context_tokens = None, turn.resource.created_by, 0
    _plan_next_store(t)
    check(t, or_reached=True)


def end_turn(t: Transition, turn: Turn, still_working: Collection[str]) -> None:
    """Keeps the budgets of this turn, and of earlier ones whose work goes on."""
    meter = t.state.meter
    _publish(t)
    turn.resource.usage.CopyFrom(meter.turn)
    if meter.turn.working_time.ToNanoseconds():
        _spend(t, pb.Usage(working_time=meter.turn.working_time))
    meter.allowances = {key: each for key, each in meter.allowances.items() if key in still_working}
    meter.allowances[turn.id] = Allowance(turn.resource.budget, usage.total(meter.turn))


def tool_called(t: Transition, called: inputs.ToolCalled) -> None:
    meter, turn = t.state.meter, t.state.turn
    if turn and turn.repeated_calls and called.item_id and called.origin == turn.id:
        turn.repeated_calls -= 1
        return
    meter.turn.tool_calls += 1
    meter.session.tool_calls += 1
    _spend(t, pb.Usage(tool_calls=1))
    if allowance := meter.allowances.get(called.origin):
        allowance.used.tool_calls += 1
    t.tell_parent(inputs.ChildUsage(t.state.session.id, usage.total(meter.session)))
    check(t)


def charge_call(t: Transition, ended: inputs.CallEnded) -> None:
    call, meter = ended.call, t.state.meter
    if tokens := call.tokens:
        if ended.cost_usd is None and not t.abilities.knows_prices:
            meter.unpriced_model = call.model
        used = pb.Usage(input_tokens=tokens.input, cached_input_tokens=tokens.cache_read)
        used.MergeFrom(pb.Usage(output_tokens=tokens.output, cost_usd=ended.cost_usd))
        meter.model = call.model
        meter.context_tokens = max(meter.context_tokens, tokens.input + tokens.output)
        _spend(t, used, 0 if t.abilities.knows_prices else _unpriced(used))
        charge(t, used)
    elif call.ending in (Ending.WHOLE, Ending.TRUNCATED):  # usage comes last, so a cut reply has none
        meter.unreported_by = f"the endpoint {t.state.session.endpoint}"


def usage_reported(t: Transition, report: inputs.UsageReported) -> None:
    meter, used = t.state.meter, report.usage
    meter.unpriced_model = None if used.HasField("cost_usd") else report.model
    meter.model, unpriced = report.model or meter.model, _unpriced(used)
    if report.is_total:
        unpriced -= _unpriced(meter.provisional)
        used, meter.provisional = usage.difference(used, meter.provisional), pb.Usage()
    else:
        meter.provisional = usage.total(meter.provisional, used)
        meter.context_tokens = max(meter.context_tokens, used.input_tokens + used.output_tokens)
    if usage.total(meter.turn, used) != meter.turn or not report.is_total:
        _spend(t, used, unpriced)
        charge(t, used)
    check(t)


def project_spent(t: Transition, month: inputs.ProjectSpent) -> None:
    state = t.state
    state.meter.project = Allowance(month.budget, month.used) if month.budget.ListFields() else None
    if state.turn:  # its time is stored only when it ends
        month.used.CopyFrom(usage.total(month.used, pb.Usage(working_time=state.meter.turn.working_time)))
    check(t, or_reached=not (state.turn and state.turn.prompted))


def charge(t: Transition, used: pb.Usage) -> None:
    meter = t.state.meter
    meter.turn, meter.session = usage.total(meter.turn, used), usage.total(meter.session, used)
    if t.state.turn is None:  # a call does not say whose work it is, so during a turn it is that turn's
        for allowance in meter.allowances.values():
            allowance.used = usage.total(allowance.used, used)
    _publish(t)


def check(t: Transition, *, or_reached: bool = False) -> None:
    """Stops the running turn, or else the work that earlier turns left running, if a budget says so."""
    for owner, budget, used in _budgets(t.state):
        if objection := _objection(budget, used, t.state.meter, or_reached):
            if t.state.turn:
                t.stop_turn(failure(pb.TurnError.LIMIT, f"The {owner}'s {objection}"))
            else:
                t.state.background_stop = f"The {owner}'s {objection}"
            return


def background_refusal(state: State, origin: str) -> str:
    """Why work that an ended turn set going may call no more tools; empty if it may."""
    allowance = state.meter.allowances.get(origin)
    bound = allowance and usage.passed(allowance.budget, allowance.used)
    return f"The budget of turn {origin} is spent: {bound}." if bound else state.background_stop


def tick(t: Transition) -> None:
    if is_working(t.state):
        check(t)
        if t.now.monotonic >= t.state.meter.next_store:
            t.must_store = True
            _plan_next_store(t)


def deadline(state: State) -> float:
    if not (state.turn and is_working(state)) or state.turn.stop or state.turn.is_ending:
        return math.inf
    # A budget may be reached, so the tick comes just after that.
    return min(state.monotonic + _seconds_left(state) + 0.001, state.meter.next_store)


def _budgets(state: State) -> list[tuple[str, pb.Budget, pb.Usage]]:
    meter = state.meter
    own = [Allowance(state.turn.resource.budget, meter.turn)] if state.turn else meter.allowances.values()
    session = "session", state.session.budget, meter.session
    project = [("project", each.budget, each.used) for each in filter(None, [meter.project])]
    return [*(("turn", each.budget, each.used) for each in own), session, *project]


def _month(meter: Meter) -> list[pb.Usage]:
    return [meter.project.used] if meter.project else []


def _spend(t: Transition, used: pb.Usage, unpriced_tokens: int = 0) -> None:
    meter = t.state.meter
    t.writes.append(effects.Spend(used, meter.model or t.state.session.model, unpriced_tokens))
    for month in _month(meter):
        month.CopyFrom(usage.total(month, used))


def _unpriced(used: pb.Usage) -> int:
    return 0 if used.HasField("cost_usd") else used.input_tokens + used.output_tokens


def _seconds_left(state: State) -> float:
    left = (
        (budget.max_working_time.ToNanoseconds() - used.working_time.ToNanoseconds()) / 1e9
        for _, budget, used in _budgets(state)
        if budget.HasField("max_working_time")
    )
    return min(left, default=math.inf)


def _plan_next_store(t: Transition) -> None:
    seconds = _STORE_SECONDS if _seconds_left(t.state) == math.inf else _STORE_SECONDS_UNDER_A_BUDGET
    t.state.meter.next_store = t.now.monotonic + seconds


def _objection(budget: pb.Budget, used: pb.Usage, meter: Meter, or_reached: bool) -> str:
    """Why work under this budget must stop, to follow "The turn's"; empty if it may go on."""
    if bound := usage.passed(budget, used, or_reached=or_reached):
        return f"budget is spent: {bound}."
    for name in ("max_cost_usd", "max_tokens"):
        if meter.unreported_by and budget.HasField(name):
            return (
                f"{name} cannot be kept, since {meter.unreported_by} reported no usage. "
                "Bound the work by max_tool_calls or max_working_time instead."
            )
    if meter.unpriced_model is not None and budget.HasField("max_cost_usd"):
        return (
            f"max_cost_usd cannot be kept, since the price of the model {meter.unpriced_model!r} is "
            "unknown. Add it under [prices] in the server's config file, or use max_tokens."
        )
    return ""


def _publish(t: Transition) -> None:
    state, meter = t.state, t.state.meter
    update = pb.UsageUpdate(turn=meter.turn if state.turn else None, session=meter.session)
    update.context_tokens = meter.context_tokens
    t.emit(state.turn_id, usage_updated=update)
    t.tell_parent(inputs.ChildUsage(state.session.id, usage.total(meter.session)))
