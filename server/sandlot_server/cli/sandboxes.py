"""`sandlot sandboxes`: a running server's sandboxes, and their processes and files."""

import shlex
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.isolation import SandboxName, SandboxOptions, find_sandbox
from sandlot_server.cli.options import Json, Server, not_empty, pairs
from sandlot_server.cli.parsing import Argument, Group, Option
from sandlot_server.cli.screen import print_json, print_list, print_table, word
from sandlot_server.cli.shell import copy_output, write_chunk

app = Group(help="Manage the sandboxes of the server at SANDLOT_ADDRESS, or on this machine.")

ProcessId = Annotated[str, Argument(metavar="PROCESS")]
_FILE_TYPES = {pb.File.FILE: "-", pb.File.DIRECTORY: "d", pb.File.SYMLINK: "l"}


@app.add()
def providers(*, as_json: Json = False, server: Server) -> None:
    """List the kinds of sandbox, and whether each works."""

    def row(it: pb.Provider) -> Sequence[object]:
        state = "forbidden" if not it.allowed else "works" if it.available else "unavailable"
        return it.id + " (default)" * it.is_default, state, "yes" if it.isolates else "no", it.remedy

    with server.connect() as client:
        print_list(client.providers(), ("ID", "STATE", "ISOLATES", "REMEDY"), row, as_json)


@app.add()
def create(
    *,
    provider: Annotated[str, Option(metavar="NAME", callback=not_empty, help="Instead of the default.")] = "",
    new_id: Annotated[str | None, Option("--id", metavar="ID", help="Its id.")] = None,
    workspace: Annotated[Path | None, Option(metavar="DIR", help="[default: a new folder]")] = None,
    settings: SandboxOptions,
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A label for it.")] = None,
    server: Server,
) -> None:
    """Start a sandbox that sessions can share, and print its id."""
    fields = settings.fields()
    fields["labels"] = pairs(label, "--label")
    with server.connect() as client:
        print(client.create_sandbox(provider, id=new_id, workspace=workspace, **fields).id)


@app.add("list")
def list_sandboxes(*, as_json: Json = False, server: Server) -> None:
    """List sandboxes."""

    def row(it: pb.Sandbox) -> Sequence[object]:
        return it.id, it.provider, word(it, "state"), it.owner_session_id or "-", it.workspace

    with server.connect() as client:
        print_list(client.sandboxes(), ("ID", "PROVIDER", "STATE", "SESSION", "WORKSPACE"), row, as_json)


@app.add()
def show(*, name: SandboxName, as_json: Json = False, server: Server) -> None:
    """Show a sandbox's settings."""
    with _open(server, name) as sandbox:
        info = sandbox.info
    if as_json:
        print_json(info)
        return
    facts = {
        "sandbox": info.id,
        "state": word(info, "state"),
        "provider": info.provider,
        "image": info.image,
        "workspace": info.workspace,
        "network": " ".join((word(info, "network"), *info.allowed_hosts)),
        "limits": ", ".join(f"{field.name}={value}" for field, value in info.limits.ListFields()),
        "memory kills": info.memory_kills,
        "session": info.owner_session_id,
        "labels": ", ".join(map("=".join, sorted(info.labels.items()))),
    }
    print_table((label, value) for label, value in facts.items() if value)


@app.add()
def suspend(
    *,
    name: SandboxName,
    force: Annotated[bool, Option("--force", help="Even if that cancels a turn.")] = False,
    server: Server,
) -> None:
    """Suspend its sessions and end its processes. Its files are kept, and its next use wakes it."""
    with _open(server, name) as sandbox:
        print(f"Suspended {sandbox.suspend(force=force).id}.")


@app.add()
def delete(
    *,
    names: Annotated[list[str], Argument(metavar="SANDBOX")],
    force: Annotated[bool, Option("--force", help="Delete the sessions that use it, too.")] = False,
    server: Server,
) -> None:
    """Destroy sandboxes. A workspace that you supplied is left as it is."""
    with server.connect() as client:
        for sandbox in {each.id: each for each in (find_sandbox(client, name) for name in names)}.values():
            sandbox.delete(force=force)
            print(f"Deleted {sandbox.id}.")


@app.add()
def ls(
    *,
    name: SandboxName,
    path: Annotated[str, Argument(metavar="FOLDER")] = "",
    recursive: Annotated[bool, Option("--recursive", "-r", help="What its folders hold too.")] = False,
    as_json: Json = False,
    server: Server,
) -> None:
    """List files of the workspace."""

    def row(it: pb.File) -> Sequence[object]:
        mode = _FILE_TYPES.get(it.kind, "?") + stat.filemode(it.mode)[1:]
        return mode, it.size_bytes, it.path + (it.link_target and f" -> {it.link_target}")

    with _open(server, name) as sandbox:
        print_list(sandbox.files(path, recursive=recursive), ("MODE", "SIZE", "PATH"), row, as_json)


@app.add()
def ps(*, name: SandboxName, as_json: Json = False, server: Server) -> None:
    """List the processes that callers started in it."""

    def row(it: pb.Process) -> Sequence[object]:
        state = word(it, "state") + (f" {it.exit_code}" if it.state == it.EXITED else "")
        return it.id, state, it.command or shlex.join(it.argv) or "(shell)"

    with _open(server, name) as sandbox:
        print_list(sandbox.processes(), ("ID", "STATE", "COMMAND"), row, as_json)


@app.add()
def logs(
    *,
    name: SandboxName,
    process_id: ProcessId,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends.")] = False,
    server: Server,
) -> None:
    """Print what a process has written."""
    with _open(server, name) as sandbox:
        process, offset = sandbox.process(process_id), None
        if follow:
            copy_output(process, None)
        while not follow and (offset or 0) < process.info.output_end:
            output = process.read(offset=offset)
            for chunk in output.chunks:
                write_chunk(chunk)
            offset = output.cursor


@app.add()
def kill(
    *,
    name: SandboxName,
    process_id: ProcessId,
    signal: Annotated[str, Option("--signal", "-s", metavar="NAME", help="Such as TERM or INT.")] = "KILL",
    server: Server,
) -> None:
    """Signal a process. KILL also ends all that it started."""
    with _open(server, name) as sandbox:
        sandbox.process(process_id).signal(signal)


@contextmanager
def _open(server: Server, name: str) -> Iterator[sandlot.Sandbox]:
    with server.connect() as client:
        yield find_sandbox(client, name)
