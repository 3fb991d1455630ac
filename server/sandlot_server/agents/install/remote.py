"""Installs an agent inside a remote sandbox: fetched by the server, then copied in.

So the sandbox needs neither a network nor npm, and the registry's credentials stay outside.
"""

import contextlib
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import anyio

from sandlot_server.agents.contract import NpmPackage
from sandlot_server.agents.install.folders import build_once
from sandlot_server.agents.install.installer import Installer, Program, folder_name
from sandlot_server.agents.install.machine import Machine, this_machine
from sandlot_server.agents.install.node import NodeTools, is_at_least
from sandlot_server.agents.install.steps import DOWNLOAD_SECONDS, TEST_RUN_SECONDS, Progress
from sandlot_server.concurrency import in_background
from sandlot_server.config.schema import MIB
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.contract import Command, Sandbox

_REPORT_BYTES = 32 * MIB
_ANSWER_BYTES = 4096
_PROBE = """
uname -s; uname -m
ldd /bin/sh 2>&1 | grep -c musl
grep -c -w avx2 /proc/cpuinfo
node --print 'process.versions.node + " " + process.execPath' || echo
"""
_FIND = 'cd "$1" && for file in ./$2; do test -f "$file" && echo "${file#./}" && exit; done; true'
# A folder is there whole or not at all, also when two sessions want it at once.
_UNPACK = """
mkdir -p "$1.$$" && tar -xzof - -C "$1.$$" && { mv -T "$1.$$" "$1" || test -d "$1"; }
failed=$?; rm -rf "$1.$$"; exit $failed
"""


class _CrossInstaller(Installer):
    """For a machine whose programs cannot run on this one."""

    async def _try_out(self, build: NpmPackage, runner: Sequence[str], executable: Path | None) -> None:
        if executable is None:
            await super()._try_out(build, runner, executable)
        else:
            executable.chmod(0o755)


class RemoteInstaller:
    def __init__(
        self, agents_dir: Path, environ: Mapping[str, str], sandbox: Sandbox, folder: str, progress: Progress
    ) -> None:
        """`folder` is the agents' folder inside the sandbox."""
        self._agents_dir, self._environ = agents_dir, environ
        self._sandbox, self._folder, self._progress = sandbox, folder, progress

    async def ensure(self, package: NpmPackage) -> Program:
        system, cpu, musl, avx2, node = [*(await self._shell(_PROBE)).splitlines(), *[""] * 5][:5]
        # These become part of a path on the server.
        system, cpu = (word.lower() if word.isidentifier() else "unknown" for word in (system, cpu))
        machine = Machine(system, cpu, musl != "0", avx2 != "0" and this_machine().avx2)
        build = machine.build_of(package)
        runner = [await self._node(build.node, node, machine)] if build.node else []
        name, pattern = folder_name(build), f"node_modules/{build.name}/{build.executable}"
        if not (executable := await self._find(name, pattern)):
            await self._copy_in(await self._fetch(package, machine), name, ".")
            executable = await self._find(name, pattern)
        if not executable:
            raise _failed(f"{self._folder}/{name} is damaged. Delete it")
        return Program([*runner, executable])

    async def _fetch(self, package: NpmPackage, machine: Machine) -> Path:
        if _runs_here(machine):
            installer = Installer(self._agents_dir, self._environ, machine)
        else:
            libc = "musl" if machine.musl else "glibc"
            cpu = machine.build_of(NpmPackage("{arch}", "", "")).name
            target = {"force": "true", "os": machine.system, "cpu": cpu, "libc": libc}
            environ = {**self._environ, **{f"npm_config_{name}": value for name, value in target.items()}}
            installer = _CrossInstaller(
                self._agents_dir / f"for-{machine.system}-{cpu}-{libc}", environ, machine
            )
            package = replace(package, node="")
        return (await installer.ensure(package, self._progress)).mounts[0]

    async def _node(self, oldest: str, found: str, machine: Machine) -> str:
        version, _, path = found.partition(" ")
        if path and is_at_least(version, oldest):
            return path
        if not _runs_here(machine):
            raise FailedPrecondition(
                "MISSING_NODE", f"This agent needs Node {oldest} or newer. Add it to the sandbox's image."
            )
        folder, inner = await NodeTools(self._agents_dir, self._environ).portable(oldest, self._progress)
        if not await self._find(folder.name, inner):
            await self._copy_in(folder, folder.name, inner)
        return f"{self._folder}/{folder.name}/{inner}"

    async def _find(self, name: str, pattern: str) -> str:
        found = (await self._shell(_FIND, f"{self._folder}/{name}", pattern)).strip()
        return found and f"{self._folder}/{name}/{found}"

    async def _copy_in(self, source: Path, name: str, part: str) -> None:
        archive = source.parent / ".packed" / source.name / "files.tar.gz"

        def pack(target: Path) -> None:
            with tarfile.open(target, "w:gz", compresslevel=1) as tar:
                tar.add(source / part, part)

        async def fill(staging: Path) -> None:
            self._progress(f"Packing {name}")
            await anyio.to_thread.run_sync(pack, staging / archive.name)

        await build_once(archive.parent, archive.exists, fill, self._progress)
        await self._shell(_UNPACK, f"{self._folder}/{name}", stdin=archive)

    async def _shell(self, script: str, *arguments: str, stdin: Path | None = None) -> str:
        process = await self._sandbox.spawn(Command(["sh", "-c", script, "sh", *arguments], {}, cwd="/"))

        async def feed() -> None:
            with contextlib.suppress(anyio.BrokenResourceError):  # its exit code tells
                if stdin:
                    async with await anyio.open_file(stdin, "rb") as file:
                        sent, size = 0, stdin.stat().st_size
                        while piece := await file.read(MIB):
                            if sent % _REPORT_BYTES == 0:
                                self._progress(
                                    f"Copying into the sandbox ({sent // MIB} of {size // MIB} MiB)"
                                )
                            await process.stdin.send(piece)
                            sent += len(piece)
                await process.stdin.aclose()

        async with contextlib.aclosing(process), in_background(feed):
            with anyio.move_on_after(DOWNLOAD_SECONDS if stdin else TEST_RUN_SECONDS):
                await process.wait()
            await process.kill()
            said = [
                b"".join([piece[:_ANSWER_BYTES] async for piece in out])
                for out in (process.stdout, process.stderr)
            ]
            stdout, stderr = (text.decode(errors="replace") for text in said)
            if code := await process.wait():
                raise _failed(
                    f"{stderr.strip()[-500:]} (exit code {code}). The image needs sh, tar and gzip, and room "
                    f"in {self._folder}"
                )
        return stdout


def _runs_here(machine: Machine) -> bool:
    return replace(machine, avx2=True) == replace(this_machine(), avx2=True)


def _failed(cause: str) -> FailedPrecondition:
    return FailedPrecondition("INSTALL_FAILED", f"Could not install the agent in the sandbox: {cause}.")
