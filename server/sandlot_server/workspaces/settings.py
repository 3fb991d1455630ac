"""Checks what a caller asks of a new sandbox against its provider and the operator's rules."""

import math
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB, SandboxesConfig
from sandlot_server.errors import FailedPrecondition, InvalidArgument, PermissionDenied
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.hosts import HostPattern
from sandlot_server.sandboxes.local import git_layout
from sandlot_server.scoping import project_of
from sandlot_server.workspaces.folders import maker_of

_POD_MEMORY_BYTES = 4096 * MIB
_MAX_HOSTS = 1000
_MAX_LABEL_BYTES = 64 * 1024
_LIMIT_RANGES = {"memory_bytes": (16 * MIB, 1 << 50), "cpus": (0.01, 4096), "max_processes": (8, 1 << 22)}


def validate(asked: pb.Sandbox, provider: pb.Provider, config: SandboxesConfig) -> pb.Sandbox:
    """The settings in effect, but for the id and the workspace."""
    if not provider.available:
        raise FailedPrecondition(
            "PROVIDER_UNAVAILABLE",
            f"The sandbox provider {provider.id!r} does not work here. {provider.remedy}",
        )
    can_close = provider.isolates and pb.Sandbox.MODEL_ONLY in provider.networks
    record = pb.Sandbox(
        provider=provider.id,
        image=asked.image or config.images.get(provider.id, ""),
        limits=asked.limits if asked.limits.ListFields() else None,
        network=asked.network or (pb.Sandbox.MODEL_ONLY if can_close else pb.Sandbox.OPEN),
        allowed_hosts=asked.allowed_hosts,
        labels=asked.labels,
    )
    if record.image and not provider.images:
        raise _cannot(provider, "run an image")
    if provider.images and provider.local_workspace and not record.image:
        raise InvalidArgument(
            "MISSING_IMAGE",
            f"{provider.id!r} needs an image. Set sandbox.image, or sandboxes.images on the server.",
        )
    if pb.Sandbox(labels=asked.labels, image=asked.image).ByteSize() > _MAX_LABEL_BYTES:
        raise InvalidArgument("BAD_LABELS", "A sandbox's labels and image may take 64 KiB in all.")
    for name, value in _default_limits(provider, config).items():
        if name in provider.limits and not getattr(record.limits, name):
            setattr(record.limits, name, value)
    _check_limits(record.limits, provider)
    _check_network(record, provider)
    return record


def _default_limits(provider: pb.Provider, config: SandboxesConfig) -> dict[str, int]:
    """A rented machine has none: its vendor's size bounds it, and another would change its price."""
    if provider.local_workspace:
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // MIB * MIB
    elif provider.id == "kubernetes":
        memory_bytes = _POD_MEMORY_BYTES
    else:
        return {}
    return {"memory_bytes": config.memory_bytes or memory_bytes, "max_processes": config.max_processes}


def _cannot(provider: pb.Provider, what: str, remedy: str = "") -> InvalidArgument:
    remedy = remedy or "Leave that out, or choose another provider: `sandlot doctor` lists them."
    return InvalidArgument("NOT_ENFORCEABLE", f"The sandbox provider {provider.id!r} cannot {what}. {remedy}")


def _check_limits(limits: pb.Sandbox.Limits, provider: pb.Provider) -> None:
    for field, value in limits.ListFields():
        least, most = _LIMIT_RANGES[field.name]
        if math.isnan(value) or not least <= value <= most:
            raise InvalidArgument(
                "BAD_LIMIT", f"limits.{field.name} is {value}. Use {least} to {most}, or leave it out."
            )
        if field.name not in provider.limits:
            raise _cannot(provider, f"enforce limits.{field.name}", provider.remedy)


def _check_network(sandbox: pb.Sandbox, provider: pb.Provider) -> None:
    if sandbox.network not in pb.Sandbox.Network.values():
        raise InvalidArgument("BAD_NETWORK", "network is none of MODEL_ONLY, ALLOW_LIST and OPEN.")
    if sandbox.network not in provider.networks:
        raise _cannot(provider, f"enforce the network rule {pb.Sandbox.Network.Name(sandbox.network)}")
    if (sandbox.network == pb.Sandbox.ALLOW_LIST) != bool(sandbox.allowed_hosts):
        raise InvalidArgument(
            "BAD_NETWORK",
            "The network rule ALLOW_LIST and allowed_hosts go together. Set both or neither.",
        )
    if len(sandbox.allowed_hosts) > _MAX_HOSTS:
        raise InvalidArgument("BAD_NETWORK", f"At most {_MAX_HOSTS} hosts can be allowed. Use `*.` patterns.")
    for host in sandbox.allowed_hosts:
        HostPattern.parse(host)


def resolve_workspace(
    cwd: str, provider: pb.Provider, site: Site, project: str, own_roots: Sequence[Path] | None
) -> Path:
    """The real path of a folder of this machine that may be used. `own_roots` are the project's."""
    shown = repr(cwd[:300])
    if not Path(cwd).is_absolute() or "\0" in cwd:
        raise InvalidArgument("BAD_CWD", f"cwd {shown} is not absolute. Give its full path on the server.")
    folder = Path(os.path.realpath(cwd))
    managed = maker_of(site, folder)
    # Before looking at the folder, so that the answer tells nothing of what lies outside the roots.
    if managed and project_of(managed) != project:
        raise PermissionDenied(
            "CWD_NOT_ALLOWED", f"cwd {shown} belongs to another project. Use one of yours."
        )
    if not managed:
        _require_within(folder, own_roots, f"cwd {shown} is outside the project's workspace_roots.")
        _require_within(
            folder, site.config.workspace_roots, f"cwd {shown} is outside sandboxes.workspace_roots."
        )
        repository = git_layout.around(site, folder) if own_roots else git_layout.Repository()
        for shared in (*repository.checkouts, *repository.git_folders):  # a sandbox would get these too
            _require_within(
                shared, own_roots, f"cwd {shown} is in a repository that leaves the project's roots."
            )
    try:
        cause = "" if stat.S_ISDIR(folder.stat().st_mode) else "is not a folder"
    except FileNotFoundError:
        cause = "does not exist"
    except OSError as error:
        cause = f"cannot be used ({error.strerror})"
    if cause:
        raise InvalidArgument(
            "BAD_CWD", f"cwd {shown} {cause} on the server. Name a folder, or no cwd for an empty one."
        )
    private = folder == site.data_dir or (folder.is_relative_to(site.folder("")) and not managed)
    system = folder == Path("/") or folder.parts[1] in ("proc", "sys", "dev")
    if provider.isolates and (private or system or folder.is_relative_to(site.agents_dir)):
        raise PermissionDenied(
            "CWD_NOT_ALLOWED", f"cwd {shown} belongs to the server or the system. Use a project's folder."
        )
    return folder


def _require_within(folder: Path, roots: Sequence[Path] | None, cause: str) -> None:
    if roots is not None and not any(folder.is_relative_to(root.resolve()) for root in roots):
        choices = f"a folder under {', '.join(map(str, roots))}, or " if roots else ""
        raise PermissionDenied("CWD_NOT_ALLOWED", f"{cause} Use {choices}no cwd for an empty folder.")
