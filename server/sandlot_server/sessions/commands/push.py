"""Pushes a session's work: what its diff shows, and nothing else."""

import tempfile
import time
from typing import IO

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.environments import addresses, pushing
from sandlot_server.environments.commits import Stage
from sandlot_server.environments.git import scratch_folder
from sandlot_server.environments.scripts import pipe
from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError
from sandlot_server.sandboxes.checkpoints.changes import digest_of
from sandlot_server.sandboxes.contract import Command
from sandlot_server.scoping import folder_name
from sandlot_server.sessions.commands.diff import session_change
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.reading.content import load_note, payload_of
from sandlot_server.store.contract import Kind

_MAX_MESSAGE_CHARS, _TITLE_CHARS = 64_000, 72
_PACK_SECONDS = 600
# Git reads the workspace's own repository only inside the sandbox. One without git has no commits to give.
_PACK_COMMITS = """
head=$(git rev-parse -q --verify 'HEAD^{commit}') && git merge-base --is-ancestor "$0" "$head" || exit 0
echo "$head"
printf '%s\\n^%s\\n' "$head" "$0" | git pack-objects --quiet --revs --stdout
"""


class _Pushes(msgspec.Struct):
    branches: dict[str, pushing.Branch] = {}
    dates: dict[str, int] = {}  # by digest, so that a retry makes the same commit
    logged: bytes = b""  # the latest Push


async def push_session(driver: Driver, request: pb.PushSessionRequest, caller: str) -> pb.Push:
    try:
        return await _push(driver, request, caller)
    except SandlotError as error:  # it may quote the remote, or a file's name
        error.message = driver.log.masker.text(error.message)
        raise


async def _push(driver: Driver, request: pb.PushSessionRequest, caller: str) -> pb.Push:
    services, session, mirrors = (
        driver.services,
        driver.state.session,
        driver.services.environments.mirrors(driver.id),
    )
    if not session.git_url:
        raise FailedPrecondition(
            "NO_REPOSITORY", "The session did not start from an environment. Take its work as a patch."
        )
    name = request.branch.removeprefix("refs/heads/")
    (mirror := mirrors.open(session.git_url)).remote.check_branch(name)
    author = await anyio.to_thread.run_sync(pushing.author_of, request.author, services.environ)
    if "\0" in request.message or len(request.message) > _MAX_MESSAGE_CHARS:
        raise InvalidArgument("BAD_SETTING", f"message may have {_MAX_MESSAGE_CHARS} characters, and no NUL.")
    if request.validate_only:
        return pb.Push(branch=name)
    if driver.state.is_busy:
        raise FailedPrecondition("SESSION_BUSY", "A turn is running. Wait for it to end, or cancel it.")
    await driver.log.committed()
    repository, move = await session_change(services, pb.GetDiffRequest(session_id=folder_name(session)))
    pushes = await load_note(services.store, session.id, notes.PUSHES_NOTE, _Pushes) or _Pushes()

    async def save() -> None:
        driver.log.note(notes.PUSHES_NOTE, notes.encode(pushes))
        await driver.log.committed()

    async with scratch_folder(services.scratch) as folder:
        stage = Stage(folder, mirror, services.environ, session.base_commit)
        with tempfile.TemporaryFile(dir=folder) as pack:
            diff, ignored = await repository.blobs(move, pack) if move else ({}, [])
            if request.expected_digest not in ("", digest := digest_of(diff)):
                raise FailedPrecondition(
                    "DIFF_CHANGED", "The session's work has changed since that digest. Review its diff again."
                )
            if not diff:
                raise FailedPrecondition(
                    "NOTHING_TO_PUSH", "The session has changed no file that git tracks."
                )
            await mirrors.fetch(mirror)
            await mirrors.require(mirror, session.base_commit)
            pack.seek(0)
            await stage.add_pack(pack)
        tree = await stage.apply(diff)
        head = await stage.clean(await _agents_commits(driver, stage), set(ignored))
        message = request.message.strip() or await _title(driver)
        commit = await stage.commit(
            head, tree, message, author, pushes.dates.setdefault(digest, int(time.time()))
        )
        await stage.refuse_secrets(commit, driver.log.masker)
        branch = pushes.branches.setdefault(name, pushing.Branch())
        said = await pushing.push(stage, mirror, commit, name, branch, save)
        count = int(await stage.line("rev-list", "--count", commit, f"^{session.base_commit}"))
    push = pb.Push.FromString(pushes.logged)
    if (push.branch, push.commit) != (name, commit):
        push = pb.Push(
            branch=name, commit=commit, digest=digest, commits=count, remote_message=said, pushed_by=caller
        )
        push = driver.log.emit(session_pushed=push).session_pushed
        pushes.logged = push.SerializeToString()
        await save()
    return push


async def _agents_commits(driver: Driver, stage: Stage) -> str:
    """Adds them to the stage, and returns the newest. Empty if the agent has left the base's history."""
    session, services = driver.state.session, driver.services
    with tempfile.TemporaryFile(dir=stage.folder, buffering=0) as file:
        async with services.workspaces.hold(session.sandbox_id) as sandbox:
            command = Command(["sh", "-c", _PACK_COMMITS, session.base_commit], {}, session_id=session.id)
            with anyio.move_on_after(_PACK_SECONDS):
                await pipe(sandbox, command, file, max_bytes=services.checkpoints.max_bytes)
        if head := _first_line(file):
            await stage.add_pack(file, "--strict")
        return head


def _first_line(file: IO[bytes]) -> str:
    file.seek(0)
    line = file.read(41).decode(errors="replace").strip()
    return line if addresses.COMMIT.fullmatch(line) else ""


async def _title(driver: Driver) -> str:
    [first] = await driver.services.store.list_resources(driver.id, Kind.TURN, limit=1)
    line = payload_of(first.latest).prompt.replace("\0", "").strip().splitlines()[0]
    return str(line if len(line) <= _TITLE_CHARS else f"{line[: _TITLE_CHARS - 3]}...")
