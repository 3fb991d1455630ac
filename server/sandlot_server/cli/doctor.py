"""`sandlot doctor`: what this machine has, what it lacks, and what to do about it."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import anyio
import click

import sandlot
from sandlot import _locations
from sandlot_server.agents.catalog import Catalog
from sandlot_server.cli import options
from sandlot_server.cli.agents import status
from sandlot_server.cli.parsing import Option
from sandlot_server.cli.screen import Screen
from sandlot_server.cli.text import one_line
from sandlot_server.config import Config, load_config
from sandlot_server.config.loader import with_default_sandbox
from sandlot_server.errors import SandlotError
from sandlot_server.gateway.supervisor import NO_ENVOY, find_envoy
from sandlot_server.models.endpoints import KEY_VARIABLES, Endpoints
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.registry import Registry

PROBE_SECONDS = 20
_STYLES = {"ok": "green", "note": "yellow", "FAIL": "red"}


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "FAIL"]  # a note is something optional that is missing
    subject: str
    text: str


def doctor(
    *,
    config: Annotated[
        Path | None,
        Option(
            "--config",
            envvar="SANDLOT_CONFIG",
            metavar="FILE",
            help="The config file to check.",
        ),
    ] = None,
    server: options.Server,
) -> None:
    """Check this machine's set-up. The exit code is 1 if something is broken."""
    try:
        settings = with_default_sandbox(load_config(config), os.environ.get("SANDLOT_SANDBOX"))
        Catalog(settings.agents, _locations.agents_dir(), os.environ)
        Endpoints(settings.endpoints, os.environ)
        _registry(settings)
        about_config = Finding("ok", "config", str(config or "none, so the defaults apply"))
    except SandlotError as error:
        settings, about_config = Config(), Finding("FAIL", "config", error.message)

    sections: dict[str, Callable[[], Iterator[Finding]]] = {
        "Programs": _programs,
        "Files": lambda: iter([about_config, *_folders()]),
        "Agents": lambda: _agents(settings),
        "Sandboxes": lambda: iter(anyio.run(_providers, settings)),
        "Keys": lambda: _keys(settings),
        "Server": lambda: _server(server),
    }
    screen = Screen(notes=sys.stdout)
    broken = False
    for title, check in sections.items():
        screen.note(title, "bold")
        for finding in check():
            screen.fragment(f"  {finding.level:<6}", _STYLES[finding.level])
            screen.fragment(f"{finding.subject:<11} {one_line(finding.text)}\n")
            broken |= finding.level == "FAIL"
    raise click.exceptions.Exit(int(broken))


def _programs() -> Iterator[Finding]:
    yield Finding("ok", "python", f"{platform.python_version()} ({sys.executable})")
    remedy = "Sandlot will fetch its own from PyPI to install agents; or install Node."
    for name in ("node", "npm"):
        path = shutil.which(name)
        if path and (version := _version(path)):
            yield Finding("ok", name, f"{version} ({path})")
        else:
            yield Finding("note", name, f"{f'{path} does not run' if path else 'Not on PATH'}. {remedy}")
    if (envoy := find_envoy()) is None:
        yield Finding("note", "envoy", NO_ENVOY)
    elif version := _version(envoy):
        # It prints "PATH version: COMMIT/VERSION/...".
        yield Finding("ok", "envoy", f"{[*version.split('/'), ''][1] or version} ({envoy})")
    else:
        yield Finding("FAIL", "envoy", f"{envoy} does not run. Reinstall it, or serve with --http off.")


def _version(program: str | Path) -> str:
    try:
        done = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip().rpartition(" ")[2]


def _folders() -> Iterator[Finding]:
    for name, folder in (("data", _locations.data_dir()), ("agents", _locations.agents_dir())):
        nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
        if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
            yield Finding("ok", name, f"{folder} ({shutil.disk_usage(nearest).free / 1e9:.1f} GB free)")
        else:
            remedy = f"Fix that, or set SANDLOT_{name.upper()}_DIR."
            yield Finding("FAIL", name, f"{nearest} is not a folder that you can write to. {remedy}")


def _agents(config: Config) -> Iterator[Finding]:
    catalog = Catalog(config.agents, _locations.agents_dir(), os.environ)
    for agent in map(catalog.describe, catalog.ids()):
        if agent.error:  # such as a missing extra, which matters only to those who use the agent
            yield Finding("FAIL" if agent.id in config.agents else "note", agent.id, agent.error)
        elif agent.installed:
            yield Finding("ok", agent.id, f"{agent.installed_version} {status(agent)}")
        elif agent.version:
            yield Finding(
                "note", agent.id, f"Installs on first use, or with `sandlot agents install {agent.id}`."
            )
        else:
            program = catalog.get(agent.id).command[0]
            remedy = f"Install it, or set `command` under [agents.{agent.id}] in the config file."
            yield Finding("note", agent.id, f"{program} was not found. {remedy}")


def _registry(config: Config) -> Registry:
    site = Site(_locations.data_dir(), _locations.agents_dir(), os.environ, config.sandboxes)
    return Registry(config.sandboxes, site)


async def _providers(config: Config) -> list[Finding]:
    async with aclosing(_registry(config)) as registry:
        providers = [await registry.describe(name) for name in registry.names()]
        findings = []
        try:
            await registry.default()
        except SandlotError as error:
            findings.append(Finding("FAIL", "default", error.message))
    for it in providers:
        if not it.allowed:
            findings.append(Finding("note", it.id, "sandboxes.allowed leaves it out."))
        elif it.available:
            text = f"{'The default. ' * it.is_default}{it.description} {it.remedy}"
            findings.append(Finding("ok", it.id, text))
        else:
            findings.append(Finding("FAIL" if it.is_default else "note", it.id, it.remedy))
    return findings


def _keys(config: Config) -> Iterator[Finding]:
    endpoints = Endpoints(config.endpoints, os.environ)
    variables = {name: found[0] for name, found in KEY_VARIABLES.items() if found and name != "ollama"}
    variables |= {name: it.api_key_env for name, it in config.endpoints.items() if it.api_key_env}
    for name, variable in variables.items():
        if endpoints.has_key(name):
            yield Finding("ok", name, "A key is set.")
        else:
            yield Finding("note", name, f"No key. Set {variable}; `--endpoint scripted` needs none.")


def _server(server: options.Server) -> Iterator[Finding]:
    try:
        with server.connect() as client:
            client.retry_for = 0
            next(client.sessions(), None)
            yield Finding("ok", "server", f"It answers at {client.address}.")
    except sandlot.SandlotError as error:
        if isinstance(error, sandlot.Unavailable) and not server.address:
            yield Finding("note", "server", "None is running. `sandlot serve` starts one; `run` needs none.")
        else:
            yield Finding("FAIL", "server", error.message)
