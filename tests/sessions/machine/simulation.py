"""A driver with no I/O: the real `step`, storage and items, with a log, an agent and a clock in memory.

Nothing happens by itself. A test says when a job ends, when the log commits, and when the server dies.
"""

import itertools
import re
from collections import Counter

import msgspec

from sandlot import v1 as pb
from sandlot_server.config import Limits
from sandlot_server.masking.masker import Masker
from sandlot_server.sessions.log.items import Items
from sandlot_server.sessions.machine import effects, inputs, notes, step, storage
from sandlot_server.sessions.machine.state import COMPLETED, DELEGATED_TURN, DelegateCall, Link, Task, Tool
from sandlot_server.sessions.machine.transition import Abilities, Config, Now
from sandlot_server.settings import choices
from tests.support import transcript
from tests.support.driver import select

ABILITIES = {
    "native": Abilities(steers=True, interrupts=True, corrects=True, saves_memory=True, forks=True),
    "plain": Abilities(saves_memory=True, forks=True),
    "forgetful": Abilities(),  # it cannot resume
}
LIMITS = Limits()
CONFIG = Config(LIMITS, ABILITIES.get)
NO_SECRETS = Masker([])
Permission = pb.PermissionRequest


class Server:
    def __init__(self):
        self.seconds = 1_000_000.0
        self.sessions = {}
        self.numbers = itertools.count(1)
        self.draining = False
        self.crashes = 0

    def create(self, agent="native", **settings):
        settings = pb.Session(**{"id": f"s{next(self.numbers)}", "agent": agent, **settings})
        session = self.sessions[settings.id] = Session(self, settings)
        session.submit(inputs.Create())
        session.commit()
        return session

    def crash(self, down_seconds=1):
        """And the next server's start."""
        self.crashes, self.draining = self.crashes + 1, False
        for session in self.sessions.values():
            session.leave_memory()
        self.seconds += down_seconds
        self.wake()

    def deploy(self):
        """SIGTERM."""
        self.draining = True
        for session in self.live():
            session.submit(inputs.Drain())

    def wait(self, seconds):
        self.seconds += seconds
        for session in self.live():
            if session.state and step.deadline(session.state, LIMITS) <= self.seconds:
                session.submit(inputs.Tick())
        self.wake()

    def wake(self):
        """As the store's index of unfinished sessions has it."""
        for session in list(self.sessions.values()):
            is_open = session.settings().state != pb.Session.SUSPENDED or session.still_open()
            if not self.draining and (
                is_open if session.wake_ns is None else session.wake_ns <= self.wall_ns
            ):
                session.load()

    def run(self):
        """Until nothing is left to do without a caller, an agent or time."""
        for _ in range(1000):
            if not any([session.work() for session in self.live()]):  # noqa: C419 - each gets its turn
                return
        raise AssertionError("the machine never comes to rest")

    def live(self):
        return [session for session in self.sessions.values() if session.state]

    @property
    def wall_ns(self):
        return round(self.seconds * 1e9)


class Log:
    masker, raw = NO_SECRETS, None

    def __init__(self, server, session_id):
        self.events, self.committed, self._server, self._session_id = [], 0, server, session_id

    def emit(self, turn_id="", **payload):
        return self.add(pb.Event(turn_id=turn_id, **payload))

    def add(self, event):
        self.before_emit()
        event.session_id, event.sequence = self._session_id, len(self.events) + 1
        event.time.FromNanoseconds(self._server.wall_ns)
        self.events.append(event)
        return event

    def delta(self, turn_id, item_id, text):
        self.emit(turn_id, item_delta={"item_id": item_id, "text": text})


class Session:
    def __init__(self, server, settings):
        self.server, self.id, self.log = server, settings.id, Log(server, settings.id)
        self.stored, self.stored_notes, self.wake_ns = b"", {}, None
        # What has happened in the world, which no crash takes back.
        self.ran, self.prompts, self.checks_run, self.rewinds_applied = Counter(), [], 0, set()
        self.check_passes, self.decision = True, Permission()  # the policy's
        self.obeys = True  # the model, when it is told to make a call again
        self.leave_memory()
        self.state = storage.decode(b"", settings, notes.SessionNote(), [])

    # The driver.

    def submit(self, given):
        self.load()
        now = Now(self.server.wall_ns, self.server.seconds, next(self.server.numbers))
        transition = step.step(self.state, given, now, CONFIG)
        for write in transition.writes:
            self._write(write)
        self.must_commit |= transition.must_store
        is_nested, self.effects = bool(self.effects), self.effects + transition.effects
        while self.effects and not is_nested:
            self._perform(self.effects[0])
            self.effects.pop(0)

    def commit(self):
        if self.state and (self.must_commit or self.notes or self.log.committed < len(self.log.events)):
            self.stored, self.wake_ns = storage.encode(self.state), step.wake_ns(self.state)
            self.stored_notes, self.notes = self.stored_notes | self.notes, {}
            self.log.committed, self.must_commit = len(self.log.events), False

    def load(self):
        if self.state is None:
            note = msgspec.json.decode(self.stored_notes[notes.SESSION_NOTE], type=notes.SessionNote)
            still_open = self.still_open()
            resources = [each for each in still_open if not isinstance(each, pb.Item)]
            self.state = state = storage.decode(self.stored, self.settings(), note, resources)
            own = [each.item_id for each in (*state.turn.tasks, *state.turn.steering)] if state.turn else []
            for item in still_open:
                if isinstance(item, pb.Item) and item.id not in own:
                    self.items.adopt(item)
            last_seen_ns = max(state.wall_ns, self.log.events[-1].time.ToNanoseconds())
            self.submit(inputs.Restarted(last_seen_ns, draining=self.server.draining))
        return self

    def leave_memory(self):
        del self.log.events[self.log.committed :]
        self.state, self.agent, self.parent, self.children = None, None, None, {}
        self.notes, self.must_commit, self.effects, self.jobs = {}, False, [], []
        self.items = Items(self.log, self._tool_called)

    def work(self, number=0):
        """One job, or the agent's next message, or leaving memory. Returns whether there was any."""
        self.commit()
        jobs = [job for job in self.jobs if self._can_end(job)]
        if self.agent and self.agent.inbox and not (jobs and number % 2):
            self.agent.read()
        elif jobs:
            self.jobs.remove(job := jobs[number % len(jobs)])
            if result := self._do(job):
                self.submit(result)
        elif self.state.is_dormant:
            self.leave_memory()
        else:
            return False
        return True

    def _write(self, write):
        match write:
            case effects.Emit(event):
                self.log.add(event)
            case effects.EmitSession():
                self.log.emit(session_updated=self.state.session)
            case effects.EmitRewind(event):
                self.log.emit(session_rewound=event)
            case effects.Note(name, value):
                self.notes[name] = value
            case effects.CloseItems(turn_id, stop_reason, going_on):
                self.items.close_turn(turn_id, stop_reason, going_on)
            case effects.CloseAllItems(stop_reason, keep, unknown, denied):
                self.items.close_all(stop_reason, keep, unknown, denied)

    def _perform(self, effect):
        match effect:
            case effects.TakeSlot():
                self.submit(inputs.SlotTaken())
            case effects.Judge(request_id):
                self.submit(
                    inputs.Judged(request_id, Permission.FromString(self.decision.SerializeToString()))
                )
            case effects.Vet(choice):
                self.submit(
                    inputs.Vetted(choices.of(choices.applied(choices.own(self.state.session), choice)))
                )
            case effects.RunAgent():
                self.agent = Agent(self)
                self.jobs.append(effect)
            case effects.StopAgent():
                self.agent.inbox, self.agent.stopped = [], True
                self.jobs = [job for job in self.jobs if not isinstance(job, effects.RunAgent)] + [effect]
            case effects.SendPrompt() | effects.SendSteering() | effects.Interrupt() | effects.Reply():
                if self.agent and not self.agent.stopped:
                    self.items.turn_id = (
                        self.state.turn_id if isinstance(effect, effects.SendPrompt) else self.items.turn_id
                    )
                    self.agent.inbox.append(effect)
            case effects.ToParent(message) if self.parent:
                self.parent.submit(message)
            case effects.ToChild(child_id, message) if (
                child_id in self.children and self.children[child_id].state
            ):
                self.children[child_id].submit(message)
            case effects.AbortCheck() if effects.RunCheck() in self.jobs:
                self.jobs[self.jobs.index(effects.RunCheck())] = effect
            case effects.Job():
                self.jobs.append(effect)

    def _can_end(self, job):
        child = self.children.get(job.task.child_id) if isinstance(job, effects.RunTask) else None
        return not (child and child.parent and child.state.has_turn(DELEGATED_TURN))

    def _do(self, job):
        state, snapshot = self.state, notes.Snapshot("native", notes.Conversation(), {})
        match job:
            case effects.RunAgent():
                if state.session.agent != "forgetful":
                    self.submit(inputs.Remember("token"))
                return inputs.AgentReady()
            case effects.StopAgent():
                self.agent = None
                return inputs.AgentExited()
            case effects.Prepare():
                return inputs.Prepared(state.turn.resource.prompt)
            case effects.Gather():
                return inputs.Gathered(state.turn.resource.prompt)
            case effects.RunCheck():
                self.checks_run += 1
                return inputs.Checked(pb.CheckResult(passed=self.check_passes))
            case effects.RestoreFiles():
                self.rewinds_applied.add(state.rewind.event.id)
                return inputs.FilesRestored()
            case effects.RunTask(task):
                return self._run_task(job, task)
            case effects.WakeParent():
                (parent := self.server.sessions[state.session.parent_session_id]).submit(
                    inputs.ChildAwoke(self.id)
                )
                parent.commit()
                tasks = parent.state.turn.tasks if parent.state.turn else []
                return inputs.ParentWoken(any(it.child_id == self.id and it.is_running for it in tasks))
        return {
            effects.ReleaseSlot: inputs.SlotReleased(),
            effects.Checkpoint: inputs.Checkpointed("checkpoint"),
            effects.ReadAnswer: inputs.AnswerRead("", "answer"),
            effects.ReadItems: inputs.ItemsRead([]),
            effects.AbortCheck: inputs.Checked(),
            effects.SaveMemory: inputs.MemorySaved(snapshot),
            effects.Save: inputs.Saved(snapshot, still_working=self.items.origins()),
        }.get(type(job))

    def _run_task(self, job, task):
        if child := self.children.pop(task.child_id, None):
            child.commit()
            if child.parent:
                child.parent = None
                child.submit(inputs.Linked(False))
            turn = child.turns()[DELEGATED_TURN]
            return (
                inputs.TaskEnded(child.id, turn)
                if turn.stop_reason
                else inputs.TaskAsleep(child.id, Link.ASLEEP)
            )
        if task.child_id not in self.server.sessions:
            self.server.create(task.profile, id=task.child_id, parent_session_id=self.id)
        self.submit(inputs.ChildCreated(task.child_id))
        child = self.children[task.child_id] = self.server.sessions[task.child_id].load()
        child.parent = self
        child.submit(inputs.Linked(True))
        child.commit()
        known = {
            *task.answers,
            *(it.child_request_id for it in self.state.requests.values() if it.child_id == child.id),
        }
        closed = {each.id: each for each in select(child.log.events, "permission_resolved")}
        for request_id in sorted(known - set(child.state.requests)):
            if request_id in closed:
                self.submit(inputs.ChildRequest(child.id, closed[request_id], frozenset()))
            else:
                self.submit(inputs.ChildRequestLost(child.id, request_id))
        if DELEGATED_TURN not in child.turns():
            child.start(task.prompt, id=DELEGATED_TURN)
        if task.aborted:
            child.submit(inputs.CancelTurn(DELEGATED_TURN))
        self.jobs.append(job)
        return None

    def _tool_called(self, entry):
        self.submit(inputs.ToolCalled(entry.origin, entry.item.id, Tool.NOT_RUN))

    # The log, as a reader sees it.

    def settings(self):
        settings = pb.Session()
        for event in reversed(self.log.events):
            if event.HasField("session_updated"):
                settings.CopyFrom(event.session_updated)
                break
        return settings

    def still_open(self):
        found = {}
        for event in self.log.events:
            kind = event.WhichOneof("payload")
            if kind in ("turn_ended", "item_completed", *transcript.CLOSERS):
                found.pop(getattr(event, kind).id, None)
            elif kind in ("turn_queued", "turn_started", "item_started", "item_updated", *transcript.OPENERS):
                found[getattr(event, kind).id] = getattr(event, kind)
        return [type(each).FromString(each.SerializeToString()) for each in found.values()]

    def turns(self):
        kinds = "turn_queued", "turn_started", "turn_ended"
        return {turn.id: turn for _, turn, _ in transcript.payloads(self.log.events, *kinds)}

    def pending(self):
        return [each for each in self.still_open() if isinstance(each, Permission)]

    def story(self):
        """The events of turns, requests and tool calls, and the notices, in a word or two each."""
        return [line for event in self.log.events if (line := _in_words(event))]

    # A caller. Each command returns once it is stored.

    def command(self, given):
        self.submit(given)
        self.commit()

    def start(self, prompt="work", **fields):
        turn = pb.Turn(**{"id": f"t{next(self.server.numbers)}", "prompt": prompt, **fields})
        self.command(inputs.QueueTurn(turn, notes.TurnNote(b"")))
        return turn.id

    def resolve(self, request, decision, **fields):
        answer = Permission(state="RESOLVED", decision=decision, decider="CALLER", **fields)
        self.command(inputs.Answer(request.id, answer))


class Agent:
    """It asks before each command, and makes again the calls that a prompt tells it to."""

    def __init__(self, session):
        self.session, self.inbox, self.stopped = session, [], False
        self.is_working = False
        self.asked, self.running, self.delegated = {}, [], {}

    def read(self):
        match self.inbox.pop(0):
            case effects.SendPrompt(text):
                self.session.prompts.append(text)
                self.is_working = True
                for line in re.findall(r'(?:arguments|instead): (?:shell )?\{"command": "(\w+)"', text):
                    self.ask(line if self.session.obeys else f"{line}_changed")
                for prompt in re.findall(r'arguments: delegate .*?"prompt": "(\w+)"', text):
                    self.delegate(prompt)
            case effects.SendSteering(text):
                self.session.prompts.append(text)
            case effects.Interrupt() if self.is_working:
                self.finish()
            case effects.Reply(reply_id, value) if reply_id in self.asked:
                key, line = self.asked.pop(reply_id)
                if value and value.updated_input_json:
                    self.ask(re.search(r'"(\w+)"\}', value.updated_input_json)[1], key)
                elif value and value.decision in transcript.ALLOWING and self.session.items.get(key):
                    self.session.ran[line] += 1
                    self.running.append(key)
                elif value and (entry := self.session.items.get(key)):
                    entry.denied = True
                    self.end_tool(key)
            case effects.Reply(reply_id, value) if reply_id in self.delegated:
                self.delegated[reply_id] = value

    def ask(self, line, key=None):
        session, number = self.session, next(self.session.server.numbers)
        call = pb.ToolCall(name="shell", input_json=f'{{"command": "{line}"}}', command={"line": line})
        key = key or f"key{number}"
        if not self.stopped and (
            entry := session.items.get(key) or session.items.put(key, pb.Item(tool_call=call))
        ):
            self.asked[f"perm{number}"] = key, line
            request = Permission(
                id=f"perm{number}", turn_id=entry.turn_id, item_id=entry.item.id, tool_call=call
            )
            session.submit(inputs.Asked(request, entry.origin))

    def delegate(self, prompt):
        self.delegated[call_id := f"call{next(self.session.server.numbers)}"] = None
        self.session.submit(inputs.Delegate(DelegateCall([Task("native", prompt)], False, call_id), 100))

    def end_tool(self, key=None):
        key = key or self.running.pop(0)
        if self.session.items.get(key):
            self.session.submit(inputs.ToolEnded(self.session.items.complete(key, None).id))

    def use(self, tokens):
        self.session.submit(inputs.UsageReported(pb.Usage(input_tokens=tokens, cost_usd=0), "model"))

    def finish(self, outcome=COMPLETED):
        self.is_working, self.running = False, []
        self.session.submit(inputs.Finished(outcome))

    def die(self):
        error = pb.TurnError(kind=pb.TurnError.AGENT_EXITED, message="It died.", retryable=True)
        self.session.submit(inputs.AgentFailed(error))


def _in_words(event):
    payload = getattr(event, kind := event.WhichOneof("payload"))
    match kind:
        case "turn_started":
            return "started"
        case "turn_ended":
            error = pb.TurnError.Kind.Name(payload.error.kind) if payload.error.kind else ""
            return f"ended {pb.Turn.StopReason.Name(payload.stop_reason)} {error}".strip()
        case "permission_requested":
            return f"asked {payload.tool_call.command.line}"
        case "permission_resolved":
            return (
                Permission.Decision.Name(payload.decision)
                if payload.state == payload.RESOLVED
                else f"request {Permission.State.Name(payload.state)}"
            )
        case "item_completed" if payload.HasField("tool_call"):
            status = "UNKNOWN" if payload.outcome_unknown else pb.Item.Status.Name(payload.status)
            return f"{payload.tool_call.command.line or payload.tool_call.name} {status}"
        case "notice":
            return pb.Notice.Kind.Name(payload.kind)
        case "session_rewound":
            return "rewound"
    return ""
