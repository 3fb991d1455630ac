"""`sandlot run`: one prompt, followed to its end."""

import json
import os
import sys
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import anyio
import click
from click import BadParameter

import sandlot
from sandlot import aio
from sandlot import v1 as pb
from sandlot._locations import data_dir
from sandlot._target import local_address
from sandlot_server.cli import options
from sandlot_server.cli.dialogue import confirmed
from sandlot_server.cli.extensions import read_json
from sandlot_server.cli.follow import Manner, follow
from sandlot_server.cli.isolation import SandboxOptions
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.repository import RepositoryOptions
from sandlot_server.cli.screen import Screen, print_json, push_summary
from sandlot_server.cli.settings import BudgetOptions, SessionOptions
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import InvalidArgument, first_cause

MAX_PROMPT_BYTES = 32 << 20
_LOOKUP_SECONDS = 3


@dataclass(frozen=True)
class Place:
    """Which session runs the turn, and on which server."""

    repository: RepositoryOptions
    profile: Annotated[
        str | None,
        Option(
            "--profile",
            "-p",
            metavar="NAME",
            callback=options.not_empty,
            help="Settings from the config file.",
        ),
    ] = None
    cwd: Annotated[
        Path | None, Option(metavar="DIR", help="The workspace. [default: the current folder]")
    ] = None
    sandbox: Annotated[
        str | None,
        Option(
            metavar="PROVIDER",
            callback=options.not_empty,
            help="What confines the agent: by default `landlock`. `host` does not.",
        ),
    ] = None
    sandbox_id: Annotated[
        str, Option(metavar="ID", callback=options.not_empty, help="Work in this shared sandbox instead.")
    ] = ""
    session_id: Annotated[
        str | None,
        Option(
            "--session",
            "-s",
            metavar="ID",
            callback=options.not_empty,
            help="Continue this session, or start it. Needs a server or --data-dir.",
        ),
    ] = None
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the embedded server's sessions here.")
    ] = None
    config: options.ConfigFile = None


def run(
    *,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Read from stdin if it is - or missing.")
    ] = None,
    settings: SessionOptions,
    attach: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image or a file for the prompt.")
    ] = None,
    output_schema: Annotated[
        str | None, Option(metavar="FILE|JSON", help="Print a value that meets this JSON Schema.")
    ] = None,
    var: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For the profile's prompt template.")
    ] = None,
    check: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            callback=options.not_empty,
            help="Must succeed; its failure goes back to the agent.",
        ),
    ] = None,
    push: Annotated[
        str,
        Option(
            metavar="BRANCH",
            callback=options.not_empty,
            help="Push the work, if the turn and its check succeed.",
        ),
    ] = "",
    allow_empty_workspace: Annotated[
        bool, Option("--allow-empty-workspace", help="Go on in an empty folder if the session's is gone.")
    ] = False,
    budget: BudgetOptions,
    manner: Manner,
    place: Place,
    isolation: SandboxOptions,
    server: options.Server,
) -> None:
    """Give an agent a prompt, and follow its work.

    The answer goes to stdout and all else to stderr. The exit code is 0 only if the turn completed. Ctrl-C
    cancels the turn. Unless SANDLOT_ADDRESS names a server, an embedded one is started for the run.
    """
    embedded = _is_embedded(server, place)
    place.repository.check()
    server.refuse_unused(embedded=embedded, config=place.config, data_dir=place.data_dir)
    if not (settings.agent or place.profile or place.session_id):
        raise BadParameter(
            "name one, such as claude or codex; see `sandlot agents list`.", param_hint="--agent"
        )
    if place.config and not embedded:
        raise BadParameter(
            "it is for an embedded server, which keeps sessions only with --data-dir. Add that.",
            param_hint="--config",
        )
    for path in attach or ():
        path.open("rb").close()  # fails before there is a session to leave behind
    turn = {
        "prompt": _prompt(prompt),
        "attachments": attach or (),
        "output_schema": _schema(output_schema),
        "variables": options.pairs(var, "--var"),
        "check": check,
        "allow_empty_workspace": allow_empty_workspace,
        "budget": budget.budget(),
    }

    sandbox = isolation.fields() | ({"provider": place.sandbox} if place.sandbox else {})

    async def work() -> int:
        async with _client(server, place) as client:
            where = _describe_embedded(place) if embedded else f"server at {client.address}"
            try:
                session, after = await _session_or_offer_host(client, place, settings, sandbox)
            except sandlot.NotFound as error:
                if error.reason != "PROFILE_NOT_FOUND":
                    raise
                hint = await _how_to_reach_profile(place.profile or "") if embedded else ""
                raise sandlot.NotFound(
                    error.reason, f"{error.message} This run uses the {where}. {hint}".strip()
                ) from None
            if off := settings.turned_off(session.info):
                await session.update(**off)
            if embedded and session.info.tools and not place.data_dir:
                raise BadParameter(
                    "nobody can reach an embedded server to answer a tool. Start `sandlot serve`, and add "
                    "--session.",
                    param_hint="--tools",
                )
            if not embedded:
                client.retry_for = None
            try:
                if push:  # before any work is spent on it
                    await session.push(push, validate_only=True)
                started = await session.run(**turn)  # type: ignore[arg-type]
            except sandlot.SandlotError as error:
                if after == 0 and not isinstance(error, sandlot.Unavailable):
                    await session.delete()  # made a moment ago, for a turn that was refused
                raise
            info, name = session.info, "" if embedded and not place.data_dir else f" {session.id}"
            line = f"Session{name} on the {where}, sandbox {info.sandbox.provider}, workspace {info.cwd}"
            Screen().note(line, "dim")
            code = await follow(session, started, after, manner, structured=bool(output_schema))
            if push and code:
                Screen().note("Nothing was pushed.", "yellow")
            elif push:
                pushed = await session.push(push)
                if manner.as_json:
                    print_json(pb.Event(session_id=session.id, session_pushed=pushed))
                Screen().note(push_summary(pushed), "green")
            return code

    try:
        raise click.exceptions.Exit(anyio.run(work))
    except BaseExceptionGroup as group:
        raise first_cause(group) from None


def _prompt(argument: str | None) -> str:
    if argument is None and (sys.stdin is None or sys.stdin.isatty()):
        raise BadParameter("give it as an argument, or on stdin.", param_hint="PROMPT")
    if argument not in (None, "-"):
        return argument or ""
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InvalidArgument("BAD_PROMPT", "The prompt is over 32 MiB. Put it in a file in the workspace.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise InvalidArgument(
            "BAD_PROMPT", "The prompt on stdin is not UTF-8. For a file, use --attach."
        ) from None


def _schema(argument: str | None) -> str | None:
    if argument is None or argument.lstrip().startswith("{"):
        return argument
    return json.dumps(read_json(Path(argument)))


def _client(server: options.Server, place: Place) -> AbstractAsyncContextManager[aio.Client]:
    if _is_embedded(server, place):
        env = {**os.environ, "SANDLOT_OWN_REPOSITORY": place.repository.url or "-"}
        return aio.embedded(data_dir=place.data_dir, config=place.config, env=env)
    return aio.connect(
        server.address, token=server.token, project=server.project, retry_for=options.FIRST_CONTACT_SECONDS
    )


def _is_embedded(server: options.Server, place: Place) -> bool:
    """A named session or sandbox must be kept somewhere: with no --data-dir, by this machine's server."""
    return not server.address and bool(place.data_dir or not (place.session_id or place.sandbox_id))


def _describe_embedded(place: Place) -> str:
    config = place.config or os.environ.get("SANDLOT_CONFIG")
    return f"embedded server (config {config})" if config else "embedded server (no config file)"


async def _how_to_reach_profile(name: str) -> str:
    """Empty unless the server that runs on this machine has it."""
    if address := local_address(data_dir()):
        with suppress(sandlot.SandlotError), anyio.move_on_after(_LOOKUP_SECONDS):
            async with aio.connect(address, retry_for=0) as client:
                await client.profile(name)
            return f"The running server has that profile: add --address {address}, or --config with its file."
    return ""


async def _session_or_offer_host(
    client: aio.Client, place: Place, given: SessionOptions, sandbox: dict[str, Any]
) -> tuple[aio.Session, int]:
    try:
        return await _session(client, place, given, sandbox)
    except sandlot.FailedPrecondition as error:
        offer = f"{error.message}\nRun it on `host` now, where it can read and change all that you can?"
        if error.reason != "NO_SANDBOX" or not confirmed(offer):
            raise
    return await _session(client, place, given, sandbox | {"provider": "host"})


async def _session(
    client: aio.Client, place: Place, given: SessionOptions, sandbox: dict[str, Any]
) -> tuple[aio.Session, int]:
    """The session, and the sequence after which its events are new."""
    session = None
    if place.session_id:
        try:
            session = await client.session(place.session_id)
        except sandlot.NotFound as error:
            if not (given.agent or place.profile):
                raise sandlot.NotFound(error.reason, f"{error.message} To start it, add --agent.") from None
    if session is None:
        base = (await client.profile(place.profile)).session if place.profile else pb.Session()
        has_workspace = base.cwd or base.sandbox_id or base.environment or place.sandbox_id
        fields: dict[str, Any] = {
            **await place.repository.fields(client),
            "id": place.session_id,
            "profile": place.profile or "",
            "cwd": place.cwd or (None if has_workspace or place.repository.environment_id else Path.cwd()),
            "sandbox": sandbox or None,
            "sandbox_id": place.sandbox_id,
        }
        return await client.create_session(given.agent or "", **fields, **given.settings()), 0

    info = session.info
    if place.cwd and place.cwd.resolve() != Path(info.cwd).resolve():
        raise BadParameter(f"the session works in {info.cwd}, which cannot change.", param_hint="--cwd")
    asked = laid_over(info.sandbox, pb.Sandbox(**sandbox))
    if asked != info.sandbox or place.sandbox_id not in ("", info.sandbox_id):
        raise BadParameter("a session's sandbox cannot change. Start a new session.", param_hint="--sandbox")
    if place.repository.environment_id not in ("", info.environment) or place.repository.ref not in (
        "",
        info.ref,
    ):
        raise BadParameter("a session's repository cannot change. Start a new session.", param_hint="--repo")
    if place.profile and place.profile != info.profile:
        raise BadParameter("a session's profile cannot change. Start a new session.", param_hint="--profile")
    changes = given.settings()
    if given.agent and given.agent != info.agent:
        changes["agent"] = given.agent
    else:  # repeating the first command must not need the session to be idle
        changes = {name: value for name, value in changes.items() if value != getattr(info, name)}
    if changes:
        await session.update(join=True, **changes)
    return session, info.last_sequence
