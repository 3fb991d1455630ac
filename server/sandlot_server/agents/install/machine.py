"""Chooses the build of a package that runs on this machine."""

import functools
import os
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from sandlot_server.agents.contract import NpmPackage
from sandlot_server.errors import FailedPrecondition

_ARCHES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64", "arm64": "arm64"}


@dataclass(frozen=True)
class Machine:
    system: str
    cpu: str
    musl: bool = False
    avx2: bool = True

    def __str__(self) -> str:
        return f"{self.system} on {self.cpu}" + (" with musl" if self.musl else "")

    def build_of(self, package: NpmPackage) -> NpmPackage:
        """The package with its placeholders filled in."""
        arch = _ARCHES.get(self.cpu.lower())
        if "{" not in package.name + package.version + package.executable:
            return package
        if arch is None or self.system not in ("linux", "darwin"):
            raise FailedPrecondition(
                "UNSUPPORTED_MACHINE",
                f"This agent has no build for {self}, only for Linux and macOS on x86-64 and ARM64. "
                "If you have one, name it as `command` in the agent's table of the config file.",
            )
        values = {
            "platform": self.system,
            "arch": arch,
            "libc": "-musl" if self.musl else "",
            "baseline": "-baseline" if arch == "x64" and not self.avx2 else "",
        }
        return replace(
            package,
            name=package.name.format_map(values),
            version=package.version.format_map(values),
            executable=package.executable.format_map(values),
        )


@functools.cache
def this_machine() -> Machine:
    if sys.platform != "linux":
        return Machine(sys.platform, platform.machine())
    return Machine("linux", platform.machine(), musl=not _has_glibc(), avx2=_has_avx2())


def release_of(package: NpmPackage) -> str:
    """The version as people know it. Some packages append the platform to it."""
    return package.version.partition("-{")[0]


def with_release(package: NpmPackage, release: str) -> NpmPackage:
    return replace(package, version=release + package.version.removeprefix(release_of(package)))


def _has_glibc() -> bool:
    try:
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except (ValueError, OSError):
        return False


def _has_avx2() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return "avx2" in next((line for line in lines if line.startswith("flags")), "").split()
    except OSError:
        return False
