"""Turns an npm package into a command that runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sandlot_server.agents.contract import NpmPackage
from sandlot_server.agents.install import steps
from sandlot_server.agents.install.folders import build_once
from sandlot_server.agents.install.machine import Machine, this_machine
from sandlot_server.agents.install.node import NodeTools
from sandlot_server.agents.install.steps import Progress, StepFailed
from sandlot_server.errors import FailedPrecondition, SandlotError, Unavailable

_NPM_OPTIONS = (
    "--ignore-scripts",
    "--global=false",
    "--install-strategy=hoisted",
    "--engine-strict=false",  # the Node that runs npm need not be the one that runs the agent
    "--no-audit",
    "--no-fund",
    "--no-save",
    "--no-package-lock",
    "--no-update-notifier",
    "--loglevel=error",
)
_OWN_COPY = "or name your own copy as `command` in the agent's table of the config file"


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    mounts: Sequence[Path] = ()  # host files and folders that a sandbox must let it read
    env: Mapping[str, str] = field(default_factory=dict)


class Installer:
    def __init__(self, agents_dir: Path, environ: Mapping[str, str], machine: Machine | None = None) -> None:
        self._agents_dir = agents_dir
        self._env = steps.client_environment(environ)
        self.node_tools = NodeTools(agents_dir, environ)
        self._machine = machine or this_machine()

    def has(self, package: NpmPackage) -> bool:
        build = self._machine.build_of(package)
        return _executable(self._folder(build), build) is not None

    async def ensure(self, package: NpmPackage, progress: Progress) -> Program:
        build = self._machine.build_of(package)
        folder = self._folder(build)
        node = await self.node_tools.node(build.node, progress) if build.node else None
        runner = [str(node.executable)] if node else []

        async def fill(staging: Path) -> None:
            await self._download(build, staging, progress)
            progress("Checking that it runs")
            await self._try_out(build, runner, _executable(staging, build))

        await build_once(folder, lambda: _executable(folder, build), fill, progress)
        return Program([*runner, str(_executable(folder, build))], [folder, *(node.mounts if node else ())])

    def _folder(self, build: NpmPackage) -> Path:
        return self._agents_dir / folder_name(build)

    async def _download(self, build: NpmPackage, staging: Path, progress: Progress) -> None:
        npm = await self.node_tools.npm(progress)
        progress(f"Downloading {_spec(build)}")
        argv = [*npm, "install", "--prefix", str(staging), *_NPM_OPTIONS, _spec(build)]
        try:
            await steps.download(argv, self._env, staging, progress)
        except StepFailed as failure:
            raise self._download_error(build, str(failure)) from None

    def _download_error(self, build: NpmPackage, output: str) -> SandlotError:
        if "EBADPLATFORM" in output:
            return FailedPrecondition(
                "UNSUPPORTED_MACHINE",
                f"{_spec(build)} does not run on {self._machine}. Use a system that it supports, "
                f"{_OWN_COPY}. npm said: {output}",
            )
        if "ETARGET" in output or "E404" in output:
            return FailedPrecondition(
                "INSTALL_FAILED",
                f"The registry has no {_spec(build)}. Set `version` to one that it has, {_OWN_COPY}. "
                f"npm said: {output}",
            )
        return Unavailable(
            "DOWNLOAD_FAILED",
            f"npm could not install {_spec(build)}. Check the network and npm's registry and proxy settings, "
            f"{_OWN_COPY}. npm said: {output}",
        )

    async def _try_out(self, build: NpmPackage, runner: Sequence[str], executable: Path | None) -> None:
        try:
            if executable is None:
                raise StepFailed(f"it has no file {build.executable}")
            executable.chmod(0o755)
            await steps.try_out([*runner, str(executable)], self._env)
        except StepFailed as failure:
            raise FailedPrecondition(
                "INSTALL_FAILED",
                f"{_spec(build)} was downloaded, but does not run on {self._machine}: {failure}. "
                f"Set another `version`, {_OWN_COPY}.",
            ) from None


def folder_name(build: NpmPackage) -> str:
    return _spec(build).removeprefix("@").replace("/", "+")


def _spec(build: NpmPackage) -> str:
    return f"{build.name}@{build.version}"


def _executable(folder: Path, build: NpmPackage) -> Path | None:
    return min((folder / "node_modules" / build.name).glob(build.executable), default=None)
