"""The providers whose sandboxes are elsewhere. Each module beside this one holds a vendor's own calls."""

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote.provider import Offer

_SIZES = ("cpus", "memory_bytes")


def _in_steps(sandbox: pb.Sandbox, cpus: float, memory_mib: int) -> str:
    if sandbox.limits.cpus % cpus:
        return f"takes limits.cpus in steps of {cpus:g}. Round it."
    if sandbox.limits.memory_bytes % (memory_mib * MIB):
        return f"takes limits.memory_bytes in steps of {memory_mib} MiB. Round it."
    return ""


def _boxd_refusal(sandbox: pb.Sandbox, _: Site) -> str:
    if bool(sandbox.limits.cpus) != bool(sandbox.limits.memory_bytes):
        return "has fixed sizes, such as 2 cpus with 8 GiB. Set both limits.cpus and limits.memory_bytes."
    return _in_steps(sandbox, 1, 1024)


def _kubernetes_refusal(sandbox: pb.Sandbox, _: Site) -> str:
    return "" if sandbox.image else "needs an image. Set sandbox.image, or sandboxes.images on the server."


def _kubernetes_remedy(site: Site) -> str:
    if site.config.kubernetes.kubeconfig or "KUBERNETES_SERVICE_HOST" in site.environ:
        return ""
    return "Run the server in a pod, or set sandboxes.kubernetes.kubeconfig."


E2B = Offer(
    title="E2B",
    name="e2b",
    sdk="e2b",
    variables=["E2B_API_KEY"],
    description="A rented virtual machine. `image` is a template. Tested only against a stand-in.",
    limits=_SIZES,
    refusal=lambda sandbox, _: _in_steps(sandbox, 1, 128),
)
DAYTONA = Offer(
    title="Daytona",
    name="daytona",
    sdk="daytona",
    variables=["DAYTONA_API_KEY"],
    description="A rented sandbox. `image` is one registered with Daytona. Tested only against a stand-in.",
    limits=_SIZES,
    refusal=lambda sandbox, _: _in_steps(sandbox, 0.5, 1),
)
BOXD = Offer(
    title="boxd",
    name="boxd",
    sdk="boxd",
    variables=["BOXD_API_KEY"],
    description="A rented virtual machine. `image` is a snapshot. Tested only against a stand-in.",
    limits=_SIZES,
    refusal=_boxd_refusal,
)
VERCEL = Offer(
    title="Vercel",
    name="vercel",
    sdk="vercel.sandbox",
    variables=["VERCEL_TOKEN", "VERCEL_TEAM_ID", "VERCEL_PROJECT_ID"],
    description="A rented virtual machine. `image` is in Vercel's registry. Tested only against a stand-in.",
    limits=_SIZES,
    refusal=lambda sandbox, _: _in_steps(sandbox, 1, 1),
)
FREESTYLE = Offer(
    title="Freestyle",
    name="freestyle",
    sdk="aiohttp",
    variables=["FREESTYLE_API_KEY"],
    description="A rented virtual machine. `image` is a snapshot. Tested only against a stand-in.",
    limits=(),
    refusal=lambda *_: "",
)
KUBERNETES = Offer(
    title="Kubernetes",
    name="kubernetes",
    sdk="kubernetes_asyncio",
    variables=[],
    description="A pod with a volume. The network rule holds only if the cluster enforces NetworkPolicy. "
    "Tested on a real API server, with a stand-in for the node.",
    limits=_SIZES,
    refusal=_kubernetes_refusal,
    remedy=_kubernetes_remedy,
    suspend_keeps=pb.Provider.WORKSPACE,
)
