"""One run of a session's agent, from its installation to the end of its whole process tree."""

import dataclasses
import logging
import signal
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from sandlot import v1 as pb
from sandlot_server.agents.catalog import ACP
from sandlot_server.agents.contract import Channel, Garbage, Json, Prompt, Translator
from sandlot_server.agents.json_lines import open_json_lines
from sandlot_server.concurrency import Wakeup
from sandlot_server.errors import SandlotError, first_cause
from sandlot_server.repository.loading import Loaded, load
from sandlot_server.sandboxes.commands import shell_exit_code
from sandlot_server.sandboxes.contract import Command, Home, Process, Sandbox
from sandlot_server.sandboxes.local.process import LocalProcess
from sandlot_server.sessions.driver.agent.launching import Prepared, prepare
from sandlot_server.sessions.driver.agent.login import Login
from sandlot_server.sessions.driver.agent.output import AgentOutput
from sandlot_server.sessions.driver.agent.snapshots import Snapshots
from sandlot_server.sessions.driver.checkout import Checkout
from sandlot_server.sessions.driver.examiner import Examiner
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.machine import effects, inputs

_STDERR_TAIL_BYTES = 4096
_TERMINATE_SECONDS = 2  # between SIGTERM and SIGKILL
_LAST_OUTPUT_SECONDS = 3
_PIPE_CLOSED = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, BrokenPipeError)

logger = logging.getLogger(__name__)


class AgentProcess:
    def __init__(
        self, live: LiveSession, checkout: Checkout, examiner: Examiner, snapshots: Snapshots
    ) -> None:
        self.output = AgentOutput(live, self)
        self.stopping = False
        self.last_heard = anyio.current_time()
        self._live = live
        self._checkout = checkout
        self._examiner = examiner
        self._snapshots = snapshots
        self._scope = anyio.CancelScope()
        self._prepared: Prepared | None = None
        self._translator: Translator | None = None
        self._process: Process | None = None
        self._stderr = b""
        self._stderr_ended = anyio.Event()
        self._outbox: deque[Json] = deque()
        self._outbox_filled = Wakeup()
        self._deferred: deque[Callable[[Translator], None]] = deque()
        self._translating = False

    @property
    def has_strays(self) -> bool:
        return isinstance(self._process, LocalProcess) and self._process.has_strays()

    @property
    def home(self) -> Home:
        assert self._prepared
        return self._prepared.home

    @property
    def loaded(self) -> Loaded:
        """From the repository."""
        assert self._prepared
        return self._prepared.loaded

    async def is_outdated(self) -> bool:
        """Whether a new process would get something else from the repository. It also renews the login."""
        live, prepared = self._live, self._prepared
        assert prepared
        await prepared.login.refresh()
        with suppress(SandlotError):  # the next start meets it again, and reports it
            now = await load(live.services.workspaces, live.state.session, live.adapter, prepared.sandbox)
            return now != prepared.loaded
        return True

    async def fall_silent(self) -> None:
        """ACP does not tie output to a prompt, and some agents send the last of it after their answer."""
        config = self._live.services.catalog.config(self._live.state.session.agent)
        if config.protocol.lower() == ACP and self.output.has_finished_a_prompt:
            with anyio.move_on_after(10 * config.late_output_seconds):  # it may have work that goes on
                while (quiet := self.last_heard + config.late_output_seconds) > anyio.current_time():
                    await anyio.sleep_until(quiet)

    async def list_models(self) -> Sequence[pb.Model] | None:
        self.tell(lambda translator: translator.list_models())
        with anyio.move_on_after(self._live.services.limits.start_seconds):
            await self.output.models_listed.wait()
        return self.output.models

    def signal(self, effect: effects.Signal) -> None:
        match effect:
            case effects.SendPrompt(text, images):
                self._live.items.turn_id = self._live.state.turn_id
                self.tell(lambda translator: translator.prompt(Prompt(text, images)))
            case effects.SendSteering(text):
                self.tell(lambda translator: translator.steer(Prompt(text)))
            case effects.Interrupt():
                self.tell(self._interrupt)
            case effects.StopAgent():
                self.stopping = True
                self._scope.cancel()

    def fail(self, error: pb.TurnError, *, cannot_resume: bool = False) -> None:
        if not self.stopping:
            self.signal(effects.StopAgent())
            self._live.submit(inputs.AgentFailed(error, cannot_resume))

    def send(self, message: Json) -> None:
        self._outbox.append(message)
        self._outbox_filled.notify()

    def tell(self, action: Callable[[Translator], None]) -> None:
        """Calls the translator, though never from inside one of its own calls."""
        self._deferred.append(action)
        if self._translating:
            return
        self._translating = True
        while self._deferred:
            action = self._deferred.popleft()
            if self._translator and not self.stopping:
                try:
                    action(self._translator)
                except Exception as error:
                    self._crashed(error)
        self._live.items.flush()
        self._translating = False

    async def run(self) -> inputs.AgentExited:
        try:
            with self._scope:
                await self._checkout.ready()
                async with (
                    prepare(self._live, self._examiner, self._snapshots, self.output.calls) as prepared,
                    anyio.create_task_group() as tasks,
                ):
                    self._prepared = prepared
                    try:
                        await self._converse(prepared, tasks)
                    finally:
                        await self._end_process()
                        with anyio.move_on_after(_TERMINATE_SECONDS, shield=True):
                            await prepared.login.notice_renewal()
                    tasks.cancel_scope.cancel()
        except Exception as error:
            self._crashed(first_cause(error))
        self.output.close()
        return inputs.AgentExited()

    async def _converse(self, prepared: Prepared, tasks: TaskGroup) -> None:
        self._translator = self._live.adapter.translator(prepared.setup, self.output)
        tasks.start_soon(self._limit_start)

        async def spawn(env: Mapping[str, str] | None = None) -> Process:
            command = dataclasses.replace(
                prepared.own_command, env={**prepared.own_command.env, **(env or {})}
            )
            with anyio.CancelScope(shield=True):  # or a stop could lose sight of it
                process = self._process = await prepared.place.spawn(command)
            if prepared.setup.endpoint:  # now, since it would slow all that comes before
                tasks.start_soon(self._live.services.prices.load)
            tasks.start_soon(self._read_stderr, process)
            tasks.start_soon(self._watch_exit, process, conversation)
            return process

        spawner = _Spawner(
            prepared.sandbox,
            prepared.home,
            prepared.command,
            self._live.services.limits.max_line_bytes,
            spawn,
        )
        with anyio.CancelScope() as conversation:
            try:
                async with (prepared.launch.open_channel or open_json_lines)(spawner) as channel:
                    tasks.start_soon(self._write, channel)
                    self.tell(lambda translator: translator.start())
                    await self._read(channel, prepared.login)
            except* _PIPE_CLOSED:
                pass
        self.fail(await self._explain_exit())

    async def _read(self, channel: Channel, login: Login) -> None:
        async def take_in() -> None:  # a function, so that no session holds its last messages while it waits
            messages = await channel.receive()
            await login.notice_renewal()
            self.last_heard = anyio.current_time()
            self.tell(lambda translator: self._translate(translator, messages))

        while True:
            await take_in()
            await self._live.log.drain()
            await anyio.lowlevel.checkpoint()

    def _translate(self, translator: Translator, messages: Sequence[Json | Garbage]) -> None:
        log, output, keep_raw = self._live.log, self.output, self._live.state.session.include_raw
        for message in messages:
            if isinstance(message, Garbage):
                text = log.masker.fragment(message.text)
                log.emit(self._live.state.turn_id, unmapped=pb.Unmapped(reason=message.reason, text=text))
                continue
            output.message = message
            if keep_raw:
                log.raw = message
            try:
                translator.receive(message)
            except Exception as error:
                output.unmapped(f"could not be translated: {type(error).__name__}: {error}"[:500])
            if keep_raw:
                self._live.items.flush()
                log.raw = None
        output.message = None

    def _interrupt(self, translator: Translator) -> None:
        if self._deferred:  # refusals of requests come first, since none may follow
            self._deferred.append(self._interrupt)
        elif (turn := self._live.state.turn) and turn.is_prompting:
            translator.interrupt()

    async def _write(self, channel: Channel) -> None:
        with suppress(*_PIPE_CLOSED):  # its exit is reported by the reader
            while True:
                await self._outbox_filled.until(lambda: self._outbox)
                message = self._outbox.popleft()
                if edits := self.output.allowed_edits:
                    self.output.allowed_edits = []
                    await self._live.before_edits(edits)
                # The agent must not act on a prompt or a decision that a crash could still lose.
                await self._live.log.committed()
                await channel.send(message)

    async def _read_stderr(self, process: Process) -> None:
        with suppress(*_PIPE_CLOSED):
            async for data in process.stderr:
                # Twice the tail is kept, so that a secret at its edge is still masked whole.
                self._stderr = (self._stderr + data)[-2 * _STDERR_TAIL_BYTES :]
        self._stderr_ended.set()

    async def _watch_exit(self, process: Process, conversation: anyio.CancelScope) -> None:
        await process.wait()
        await process.kill()  # children that hold its pipes would keep its output from ending
        conversation.deadline = anyio.current_time() + _LAST_OUTPUT_SECONDS

    async def _limit_start(self) -> None:
        seconds = self._live.services.limits.start_seconds
        await anyio.sleep(seconds)
        if not self.output.is_ready:
            message = f"The agent did not finish its handshake in {seconds:g} s (limits.start_seconds)."
            error = pb.TurnError(kind=pb.TurnError.STALLED, message=message, stderr_tail=self._stderr_tail())
            error.retryable = True
            self.fail(error)

    async def _explain_exit(self) -> pb.TurnError:
        error = pb.TurnError(kind=pb.TurnError.AGENT_EXITED, retryable=self.output.is_ready)
        how = "closed its output"
        with anyio.move_on_after(_TERMINATE_SECONDS):
            if self._process:
                code = await self._process.wait()
                error.exit_code = shell_exit_code(code)
                how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"
                await self._stderr_ended.wait()
        error.stderr_tail = self._stderr_tail()
        when = "" if self.output.is_ready else " before it was ready"
        last_words = "".join(f": {line[:300]}" for line in error.stderr_tail.strip().splitlines()[-1:])
        error.message = f"The agent {how}{when}{last_words or '.'}"
        if (refusal := self._live.adapter.key_refused) and refusal in error.stderr_tail:
            error.kind, error.retryable = pb.TurnError.AUTH, False
        return error

    async def _end_process(self) -> None:
        if self._process:
            with anyio.CancelScope(shield=True):
                with anyio.move_on_after(_TERMINATE_SECONDS):
                    await self._process.signal(signal.SIGTERM)
                    await self._process.wait()
                await self._process.aclose()

    def _stderr_tail(self) -> str:
        return self._live.log.masker.text(self._stderr.decode(errors="replace"))[-_STDERR_TAIL_BYTES:]

    def _crashed(self, error: BaseException) -> None:
        if not isinstance(error, SandlotError):
            trace = self._live.log.masker.traceback(error)
            logger.error(
                "the agent's adapter failed",
                extra={"session": self._live.state.session.id, "exception": trace},
            )
        kind = pb.TurnError.AGENT_ERROR if self.output.is_ready else pb.TurnError.START_FAILED
        if isinstance(error, SandlotError) and error.reason == "DISK_FULL":
            kind = pb.TurnError.STORAGE
        self.fail(
            pb.TurnError(
                kind=kind, message=str(error) or type(error).__name__, stderr_tail=self._stderr_tail()
            )
        )


@dataclasses.dataclass(frozen=True)
class _Spawner:
    sandbox: Sandbox
    home: Home
    command: Command
    max_line_bytes: int
    start: Callable[[Mapping[str, str] | None], Awaitable[Process]]

    async def spawn(self, env: Mapping[str, str] | None = None) -> Process:
        return await self.start(env)
