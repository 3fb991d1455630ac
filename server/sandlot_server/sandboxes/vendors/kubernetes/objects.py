"""The three objects of a sandbox, all named by its `external_id`. The claim owns the others."""

import hashlib
import re
from pathlib import PurePosixPath
from typing import Any

from sandlot import v1 as pb
from sandlot_server.config.schema import SandboxesConfig
from sandlot_server.sandboxes.remote import vendor

Json = dict[str, Any]

CONTAINER = "sandbox"
_USER = 1000
_RESERVED_BYTES = 1 << 30
_MAKE_FOLDER = "import os, sys; os.makedirs(sys.argv[1], exist_ok=True)"
_SELECTOR = "sandlot-pod"
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.A)

# The pod's own process. A pod's deadline cannot be put off, so this ends it unless the lease is renewed.
_HOLD = """
import os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
lease, seconds = pathlib.Path(sys.argv[1]), float(sys.argv[2])
lease.touch()
while (left := lease.stat().st_mtime + seconds - time.time()) > 0:
    time.sleep(min(left, seconds))
"""


def lease(sandbox: pb.Sandbox, config: SandboxesConfig) -> str:
    return f"{config.remote_folder}/{sandbox.external_id}.lease"


def _metadata(sandbox: pb.Sandbox, name: str, claim_uid: str = "") -> Json:
    labels = vendor.labels(sandbox)
    # Not every id of ours can be a label's value. The annotations have it whole.
    values = {
        key: value if _LABEL_VALUE.fullmatch(value) else hashlib.sha256(value.encode()).hexdigest()[:32]
        for key, value in labels.items()
    }
    owner = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "name": name, "uid": claim_uid}
    return {
        "name": name,
        "labels": {"app.kubernetes.io/managed-by": "sandlot", _SELECTOR: name, **values},
        "annotations": labels,
        "ownerReferences": [owner] if claim_uid else [],
    }


def claim(sandbox: pb.Sandbox, name: str, config: SandboxesConfig) -> Json:
    spec: Json = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": str(config.kubernetes.volume_bytes)}},
    }
    if config.kubernetes.storage_class:
        spec["storageClassName"] = config.kubernetes.storage_class
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": _metadata(sandbox, name),
        "spec": spec,
    }


def network_policy(sandbox: pb.Sandbox, claim_uid: str) -> Json:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _metadata(sandbox, sandbox.external_id, claim_uid),
        "spec": {
            "podSelector": {"matchLabels": {_SELECTOR: sandbox.external_id}},
            "policyTypes": ["Ingress", "Egress"],
            "egress": [] if vendor.is_offline(sandbox) else [{}],
        },
    }


def pod(sandbox: pb.Sandbox, claim_uid: str, config: SandboxesConfig) -> Json:
    limits = {}
    if sandbox.limits.cpus:
        limits["cpu"] = f"{round(sandbox.limits.cpus * 1000)}m"
    if sandbox.limits.memory_bytes:
        limits["memory"] = str(sandbox.limits.memory_bytes)
    mounts = [{"name": "files", "mountPath": config.remote_folder}]
    # With no request, a pod would reserve its whole limit.
    requests = (
        {"memory": str(min(sandbox.limits.memory_bytes, _RESERVED_BYTES))} if "memory" in limits else {}
    )
    container = {
        "image": sandbox.image,
        "resources": {"limits": limits, "requests": requests},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    first = []
    if not PurePosixPath(sandbox.workspace).is_relative_to(config.remote_folder):
        # The kubelet would make the folder as root, and git distrusts one that belongs to another user.
        make = ["python3", "-I", "-S", "-c", _MAKE_FOLDER, f"{config.remote_folder}/workspace"]
        first = [{**container, "name": "workspace", "command": make, "volumeMounts": list(mounts)}]
        mounts.append({"name": "files", "mountPath": sandbox.workspace, "subPath": "workspace"})
    spec: Json = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "imagePullSecrets": [{"name": name} for name in config.kubernetes.image_pull_secrets],
        "initContainers": first,
        "containers": [
            {
                **container,
                "name": CONTAINER,
                "command": ["python3", "-I", "-S", "-c", _HOLD],
                "args": [lease(sandbox, config), str(config.lifetime_seconds)],
                "volumeMounts": mounts,
            }
        ],
        "volumes": [{"name": "files", "persistentVolumeClaim": {"claimName": sandbox.external_id}}],
    }
    if config.kubernetes.runtime_class:
        spec["runtimeClassName"] = config.kubernetes.runtime_class
    metadata = _metadata(sandbox, sandbox.external_id, claim_uid)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
