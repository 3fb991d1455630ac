"""Makes a session's workspace from its environment: as a copy of a build, or set up in place."""

import copy
import tempfile
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.environments import addresses, scripts
from sandlot_server.environments.builds import Build, Builds
from sandlot_server.environments.cache import Cache, is_unused
from sandlot_server.environments.checkout import check_out
from sandlot_server.environments.git import run_program, scratch_folder
from sandlot_server.environments.library import Library
from sandlot_server.environments.mirrors import Mirrors, Source
from sandlot_server.errors import InvalidArgument, NotFound
from sandlot_server.masking.masker import Masker
from sandlot_server.masking.vault import Vault
from sandlot_server.projects import limits
from sandlot_server.projects.directory import Directory
from sandlot_server.sandboxes.contract import Command
from sandlot_server.sandboxes.local.paths import remove_folder
from sandlot_server.scoping import bare
from sandlot_server.workspaces.manager import Workspaces

Write = Callable[[str], None]

_TIDY_SECONDS = 3600


@dataclass(frozen=True)
class Environments:
    library: Library
    directory: Directory
    all_mirrors: Mirrors
    builds: Builds
    cache: Cache
    workspaces: Workspaces
    vault: Vault
    known_secrets: Sequence[str]
    scratch: Path

    def mirrors(self, scoped_id: str) -> Mirrors:
        return self.all_mirrors.of(self.directory.of(scoped_id))

    async def apply(self, session: pb.Session) -> None:
        """Fills in, from a new session's environment, what the caller left unset."""
        if not session.environment:
            if session.ref:
                raise InvalidArgument("BAD_SETTING", "`ref` is in an environment's repository. Name one.")
            return
        if session.cwd or session.sandbox_id or session.sandbox.workspace:
            raise InvalidArgument(
                "BAD_SETTING", "An environment makes a new workspace. Leave `cwd` and `sandbox_id` out."
            )
        try:
            environment = await self.library.shown(session.environment)
        except NotFound as error:
            raise InvalidArgument("UNKNOWN_ENVIRONMENT", error.message) from None
        if session.ref:
            addresses.check_ref(session.ref, "ref")
        base = pb.Session(sandbox=environment.sandbox, env=environment.env, ref=environment.ref)
        session.CopyFrom(laid_over(base, session))
        session.git_url = environment.git_url
        await self._sandbox_for(environment, session.sandbox)

    async def build(
        self, environment_id: str, heartbeat: float
    ) -> AsyncGenerator[pb.BuildEnvironmentResponse, None]:
        environment = await self.library.get(environment_id)
        sandbox = await self._sandbox_for(environment, copy.copy(environment.sandbox))
        async with aclosing(self._follow_build(environment, sandbox, heartbeat)) as responses:
            async for response in responses:
                yield response

    async def fill(
        self, environment: pb.Environment, session: pb.Session, step: Write, write: Write
    ) -> Source:
        """The workspace must be empty. `step` is told what is being done, and `write` the output."""
        sandbox = session.sandbox
        self.library.check_limits(environment)
        scripts.check_network(environment, sandbox, await self.workspaces.provider(sandbox.provider))
        step(f"Fetching {environment.git_url}.")
        source = await self.mirrors(environment.id).newest(environment.git_url, session.ref)
        if not sandbox.mount_path:
            step(
                f"Checking out {source.commit[:12]}" + (", and running set-up." if environment.setup else ".")
            )
            await self._check_out(source, sandbox)
            await self._run(environment, "setup", sandbox, write)
            return source
        while True:
            with self.cache.newest(self._key(environment, sandbox)) as kept:
                if kept:
                    step(f"Copying the build of {kept.source.commit[:12]}.")
                    copy = ("cp", "-a", "--reflink=auto", f"{kept.workspace}/.", sandbox.workspace)
                    await run_program(*copy, env={"PATH": self.all_mirrors.environ.get("PATH", "")})
                    break
            step(f"Waiting for a build of the environment {bare(environment.id)}.")
            async with aclosing(self._follow_build(environment, sandbox, _TIDY_SECONDS)) as responses:
                async for response in responses:
                    write(response.output)
            source = await self.mirrors(environment.id).newest(environment.git_url, session.ref)
        if kept.source != source:
            step(f"Moving it to {source.commit[:12]}.")
            await check_out(
                self.mirrors(sandbox.id), source, Path(sandbox.workspace), self.scratch, kept.source.commit
            )
        if kept.source.commit != source.commit:
            await self._run(environment, "refresh", sandbox, write)
        return source

    async def build_if_missing(self, session: pb.Session) -> None:
        environment = await self.library.get(session.environment)
        sandbox = await self._sandbox_for(environment, copy.copy(session.sandbox))
        with self.cache.newest(self._key(environment, sandbox)) as kept:
            if kept or not (await self.workspaces.provider(sandbox.provider)).cached_builds:
                return
        async with aclosing(self._follow_build(environment, sandbox, _TIDY_SECONDS)) as responses:
            async for _ in responses:
                pass

    async def edition(self, session: pb.Session) -> bytes:
        """Differs whenever a new workspace for the session would: by its commit, its scripts or its build."""
        environment = await self.library.get(session.environment)
        source = await self.mirrors(environment.id).newest(environment.git_url, session.ref)
        sandbox = await self._sandbox_for(environment, copy.copy(session.sandbox))
        with self.cache.newest(key := self._key(environment, sandbox)) as kept:
            return f"{source.commit} {key} {kept and kept.workspace}".encode()

    async def delete(self, environment_id: str) -> None:
        await self.library.delete(environment_id)
        await self.builds.forget(environment_id)
        await self.cache.tidy(deleted=environment_id)

    async def tidy_forever(self) -> None:
        while True:
            await self.cache.tidy()
            for mirror in filter(is_unused, self.all_mirrors.folder.glob("*")):
                await anyio.to_thread.run_sync(remove_folder, mirror.rename(self.scratch / mirror.name))
            await anyio.sleep(_TIDY_SECONDS)

    async def _sandbox_for(self, environment: pb.Environment, asked: pb.Sandbox) -> pb.Sandbox:
        """The settings in effect. Raises if the scripts cannot run there as they should."""
        self.library.check_limits(environment)
        sandbox = await limits.settle_sandbox(self.workspaces, self.directory.of(environment.id), asked)
        scripts.check_network(environment, sandbox, await self.workspaces.provider(sandbox.provider))
        return sandbox

    def _key(self, environment: pb.Environment, sandbox: pb.Sandbox) -> str:
        recipe = laid_over(environment, pb.Environment(), ["sandbox", "setup_timeout"])
        recipe.sandbox.provider, recipe.sandbox.image = sandbox.provider, sandbox.image
        return f"{environment.id}.{self.vault.fingerprint(recipe).hex()[:24]}"

    def _follow_build(
        self, environment: pb.Environment, sandbox: pb.Sandbox, heartbeat: float
    ) -> AsyncGenerator[pb.BuildEnvironmentResponse, None]:
        key = self._key(environment, sandbox)
        return self.builds.follow(
            environment.id, key, partial(self._build, environment, sandbox, key), heartbeat
        )

    async def _build(self, environment: pb.Environment, like: pb.Sandbox, key: str, build: Build) -> None:
        """Always of the environment's own ref, so that no session's branch reaches another session."""
        source = await self.mirrors(environment.id).newest(environment.git_url, environment.ref)
        build.info.commit = source.commit
        async with scripts.temporary_sandbox(self.workspaces, environment, like) as sandbox:
            await self._check_out(source, sandbox)
            await self._run_in(environment, "setup", sandbox, build.write)
            build.info.exit_code = 0
            if sandbox.mount_path:
                await self.workspaces.suspend(sandbox.id)
                self.cache.add(key, Path(sandbox.workspace), source)
        await self.cache.tidy()

    async def _check_out(self, source: Source, sandbox: pb.Sandbox) -> None:
        if (await self.workspaces.provider(sandbox.provider)).local_workspace:
            await check_out(self.mirrors(sandbox.id), source, Path(sandbox.workspace), self.scratch)
            return
        async with scratch_folder(self.scratch) as clone, self.workspaces.hold(sandbox.id) as inside:
            await check_out(self.mirrors(sandbox.id), source, clone.resolve(), self.scratch)
            with tempfile.TemporaryFile(dir=self.scratch) as archive:
                path = {"PATH": self.all_mirrors.environ.get("PATH", "")}
                names = sorted(f"./{each.name}" for each in clone.iterdir())
                await run_program("tar", "-cf", "-", *names, stdout=archive, cwd=clone, env=path)
                archive.seek(0)
                await scripts.pipe(inside, Command(["tar", "-xof", "-"], {}), archive)

    async def _run(self, environment: pb.Environment, name: str, sandbox: pb.Sandbox, write: Write) -> None:
        """On a session's workspace. A folder of this machine gets a sandbox of the script's own."""
        if not getattr(environment, name).strip():
            return
        if (await self.workspaces.provider(sandbox.provider)).local_workspace:
            async with scripts.temporary_sandbox(
                self.workspaces, environment, sandbox, sandbox.workspace
            ) as own:
                await self._run_in(environment, name, own, write)
        else:
            await self._run_in(environment, name, sandbox, write)

    async def _run_in(
        self, environment: pb.Environment, name: str, sandbox: pb.Sandbox, write: Write
    ) -> None:
        masker = Masker([*self.known_secrets, *environment.setup_secrets.values()])
        await scripts.run_script(self.workspaces, environment, name, sandbox, masker, write)
