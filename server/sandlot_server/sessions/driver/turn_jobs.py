"""The I/O of a turn's phases. Each job only looks, or acts, and reports: the machine decides what follows."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.agents.features import support
from sandlot_server.errors import SandlotError
from sandlot_server.projects import limits
from sandlot_server.repository.commands import expand
from sandlot_server.sandboxes.commands import shell_argv
from sandlot_server.sandboxes.contract import Command, Home
from sandlot_server.sandboxes.one_shot import run_command
from sandlot_server.scoping import folder_name, project_of
from sandlot_server.sessions.driver import attachments
from sandlot_server.sessions.driver.agent.model_keys import without_keys
from sandlot_server.sessions.driver.agent.process import AgentProcess
from sandlot_server.sessions.driver.agent.snapshots import Snapshots
from sandlot_server.sessions.driver.checkout import Checkout
from sandlot_server.sessions.driver.checkpoints import Checkpoints
from sandlot_server.sessions.driver.inheritance import reload_policies, reload_spend
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.machine import effects, inputs, notes, prompts
from sandlot_server.sessions.machine.state import Route, Turn
from sandlot_server.sessions.reading import history
from sandlot_server.sessions.reading.content import load_note, whole_text
from sandlot_server.settings import choices, routing, structured_output, validation
from sandlot_server.settings.profiles import examples
from sandlot_server.workspaces import folders

_CHECK_OUTPUT_CHARS = 16_000


class TurnJobs:
    def __init__(
        self, live: LiveSession, checkout: Checkout, checkpoints: Checkpoints, snapshots: Snapshots
    ) -> None:
        self._live, self._state, self._services = live, live.state, live.services
        self._checkout = checkout
        self._checkpoints = checkpoints
        self._snapshots = snapshots
        self._home: Home | None = None  # of the latest agent that was to get a prompt
        self._check_scope: anyio.CancelScope | None = None

    def plan(
        self, job: effects.TurnJob, process: AgentProcess | None
    ) -> Callable[[], Awaitable[inputs.Input]]:
        work: Callable[[Turn], Awaitable[inputs.Input]]
        match job:
            case effects.Gather():
                assert process
                work = partial(self._gather, process)
            case effects.ReadAnswer(schema_json):
                work = partial(self._read_answer, schema_json)
            case effects.RunCheck():
                self._check_scope = anyio.CancelScope()
                work = partial(self._check, self._check_scope)
            case _:
                work = {
                    effects.Prepare: self._prepare,
                    effects.Repair: self._repair,
                    effects.Checkpoint: self._checkpoint,
                    effects.ReadItems: self._read_items,
                    effects.SaveMemory: self._save_memory,
                    effects.Save: self._save,
                }[type(job)]
        return partial(self._reporting_failure, work)

    def abort_check(self) -> None:
        if self._check_scope:
            self._check_scope.cancel()

    def vet(self, choice: pb.AgentChoice) -> inputs.Vetted:
        """Its key, say, may have gone since the session was made."""
        assert self._state.turn
        session, turn = choices.applied(self._state.session, choice), self._state.turn.resource
        session.ClearField("retry_policy")
        try:
            validation.validate_session(self._services, session, self._live.secrets())
            adapter = self._services.catalog.get(session.agent)
            validation.check_budget(adapter, turn.budget)
            attachments.check_fit(adapter, turn)
        except SandlotError as error:
            return inputs.Vetted(choices.of(session), error.message)
        return inputs.Vetted(choices.of(session))

    async def _reporting_failure(self, work: Callable[[Turn], Awaitable[inputs.Input]]) -> inputs.Input:
        turn = self._state.turn
        assert turn
        try:
            return await work(turn)
        except SandlotError as error:
            if turn.is_ending or turn.is_paused:  # the session is loaded again, and the job with it
                raise
            return inputs.Failed(error)

    async def _prepare(self, turn: Turn) -> inputs.Prepared | inputs.Postponed:
        session, workspaces = self._state.session, self._services.workspaces
        even_empty = turn.resource.allow_empty_workspace and not turn.prompted
        even_empty |= self._state.awaits_checkout
        self._live.items.last_message = self._live.items.last_message if turn.prompted else None
        await self._services.rewind_locks.wait(session)
        await self._services.store.check_room()
        if arrival := await workspaces.arrive(session.sandbox_id, even_empty=even_empty):
            is_local = (await workspaces.provider(session.sandbox.provider)).local_workspace
            if_lost = folders.gone(session.sandbox.workspace, "was left on another replica")
            self._live.submit(inputs.Moved(*arrival, is_local, if_lost))
        await reload_policies(self._live)
        await reload_spend(self._live)
        if not await self._checkout.ready(lambda: turn.stop or self._state.unloading):
            return inputs.Postponed()
        found = await workspaces.find_workspace(session.sandbox_id)
        if found == "gone" and not (even_empty and folders.is_made_by_server(session.sandbox.workspace)):
            raise folders.gone(session.sandbox.workspace)
        prompt = await self._prompt_as_sent(turn.resource)
        return inputs.Prepared(prompt, [] if turn.resource.compact else self._routes(prompt), found)

    def _routes(self, prompt: str) -> list[Route]:
        session, profiles = self._state.session, self._services.profiles
        profile = profiles.find(session.profile)
        project = self._services.directory.projects.get(project_of(session.id), pb.Project())
        if session.profile and not profile:
            message = f"The profile {session.profile} is gone, with its template, examples and routes."
            self._live.notice(pb.Notice.WARNING, message)
        return [
            Route(choices.of(profiles.get(route.profile).session), route.profile, number)
            for number, route in enumerate(profile.routes if profile else ())
            if limits.has_profile(project, route.profile)
            and routing.holds(route, session, self._state.meter.session, prompt, self._services.latencies)
        ]

    async def _repair(self, _: Turn) -> inputs.Repaired:
        sandbox_id, workspaces = self._state.session.sandbox_id, self._services.workspaces
        async with self._checkpoints.lock:
            if await workspaces.find_workspace(sandbox_id) == "gone":
                await workspaces.remake_workspace(sandbox_id)
            await workspaces.suspend(sandbox_id)
        return inputs.Repaired()

    async def _checkpoint(self, turn: Turn) -> inputs.Checkpointed:
        checkpoint = "" if turn.resume_phase else await self._checkpoints.take()
        if not turn.stop:
            await self._services.workspaces.watch(self._state.session.sandbox_id, self, self._live.announce)
        return inputs.Checkpointed(checkpoint)

    async def _gather(self, process: AgentProcess, turn: Turn) -> inputs.Gathered | inputs.Outdated:
        state, store, agent = self._state, self._services.store, self._state.agent
        if agent is None or (agent.checked_in != turn.id and await process.is_outdated()):
            return inputs.Outdated()
        await self._load_prices(turn)
        self._home = process.home
        task = expand(await self._prompt_as_sent(turn.resource), process.loaded.commands)
        parts = inputs.Gathered(task, instructions=process.loaded.instructions)
        if turn.repeats_task or agent.prompted_in != turn.id:
            this_turn = turn.id if turn.repeats_task else ""
            parts.history = await history.unremembered(
                store, self._live.id, state.note.conversation, this_turn
            )
        if turn.repeats_task:
            parts.images, parts.files = await attachments.deliver(self._live, turn.resource, process.home)
            profile = None if turn.resource.compact else self._services.profiles.find(state.session.profile)
            parts.examples = await examples.most_alike(
                store, project_of(self._live.id), profile, turn.resource
            )
            parts.record = (
                await history.record_of_turn(store, self._live.id, turn.id) if turn.prompted else ()
            )
        await process.fall_silent()
        return parts

    async def _read_answer(self, schema_json: str, turn: Turn) -> inputs.AnswerRead:
        item = self._live.items.last_message or pb.Item()
        cut = item.agent_message.text, item.truncated, "agent_message.text"
        answer = inputs.AnswerRead(item.id, await whole_text(self._services.store, self._live.id, *cut))
        try:
            if schema_json:
                as_yaml = turn.resource.output_format == pb.Turn.YAML
                answer.output_json = await structured_output.extract(
                    answer.text, schema_json, as_yaml=as_yaml
                )
        except structured_output.Mismatch as mismatch:
            answer.mistake = str(mismatch)
        return answer

    async def _check(self, scope: anyio.CancelScope, turn: Turn) -> inputs.Checked:
        try:
            with scope:
                return inputs.Checked(await self._run_check(turn.resource.check))
        except SandlotError as error:
            return inputs.Checked(error=error.message)
        return inputs.Checked()

    async def _run_check(self, check: pb.Check) -> pb.CheckResult:
        live, session, workspaces = self._live, self._state.session, self._services.workspaces
        # The command runs the agent's code, which must no more see a key than the agent does.
        env = await without_keys(live, {**session.env, **live.secrets()})
        sandbox = await workspaces.open(session.sandbox_id, session.id)
        async with workspaces.access(session.sandbox_id, live.announce, folder_name(session)) as access:
            argv = shell_argv(f"exec 2>&1\n{check.command}")
            command = Command(argv, access.variables(env), session.cwd, folder_name(session))
            ran = await run_command(sandbox, command, seconds=check.timeout.ToNanoseconds() / 1e9)
        # Masked before it is shortened, which could cut a secret in two.
        output = prompts.shorten(live.log.masker.text(ran.stdout + ran.stderr), _CHECK_OUTPUT_CHARS)
        passed = ran.exit_code == 0 and not ran.timed_out
        return pb.CheckResult(passed=passed, exit_code=ran.exit_code, timed_out=ran.timed_out, output=output)

    async def _read_items(self, turn: Turn) -> inputs.ItemsRead:
        source = self._services.store, self._live.id
        return inputs.ItemsRead(await history.items_of_turn(*source, turn.id), await history.recent(*source))

    async def _save_memory(self, turn: Turn) -> inputs.MemorySaved:
        home, self._home = self._home, None
        is_worth_saving = turn.prompted and home and self._live.adapter.state_paths
        snapshot = await self._snapshots.take(home.files) if home and is_worth_saving else None
        await self._services.workspaces.guard.end(self._state.session.sandbox_id, self)
        return inputs.MemorySaved(snapshot)

    async def _save(self, turn: Turn) -> inputs.Saved:
        state, services, items = self._state, self._services, self._live.items
        if is_stored := turn.memory_replaced or turn.memory_saved:  # a fork from this turn gets a copy
            self._home = None
        snapshot = (await self._save_memory(turn)).snapshot
        if is_stored:
            snapshot = await self._snapshots.latest() or notes.Snapshot(
                state.session.agent, state.note.conversation, {}
            )
        changes, cuts = await self._live.log.shortened(await self._checkpoints.after_turn(turn))
        if turn.routed_to and turn.outcome and turn.outcome.stop_reason != pb.Turn.CANCELLED:
            services.latencies.add(turn.routed_to, state.meter.turn.working_time.ToNanoseconds() / 1e9)
        return inputs.Saved(snapshot, changes, items.last_message, items.origins(), cuts)

    async def _prompt_as_sent(self, turn: pb.Turn) -> str:
        store = self._services.store
        note = await load_note(store, self._live.id, notes.turn_note(turn.id), notes.TurnNote)
        if note and note.sealed_prompt:
            return self._services.vault.unseal(note.sealed_prompt).decode()
        return await whole_text(store, self._live.id, turn.prompt, turn.truncated, "prompt")

    async def _load_prices(self, turn: Turn) -> None:
        session = self._state.session
        cost_matters = self._state.meter.project or any(
            each.HasField("max_cost_usd") for each in (turn.resource.budget, session.budget)
        )
        with suppress(SandlotError):  # its agent may have left the config, which its start reports
            # An agent that gives its own costs knows the price of its default model, but not of every other.
            knows_price = support(self._live.adapter)[Feature.COST] != pb.Agent.EMULATED and not session.model
            if cost_matters or session.endpoint or not knows_price:
                await self._services.prices.load()
