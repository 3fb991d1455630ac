"""The lifetimes of a vendor's sandboxes, and its errors in our words."""

import contextlib
import functools
import importlib.util
import logging
import pkgutil
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import anyio

from sandlot import v1 as pb
from sandlot_server.concurrency import in_background
from sandlot_server.errors import (
    FailedPrecondition,
    InvalidArgument,
    SandlotError,
    Unavailable,
    first_cause,
)
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote.bundle import bundle
from sandlot_server.sandboxes.remote.connection import Connection
from sandlot_server.sandboxes.remote.link import Link
from sandlot_server.sandboxes.remote.sandbox import RemoteSandbox
from sandlot_server.sandboxes.remote.vendor import Gone, Stdio, Vendor

log = logging.getLogger(__name__)

_GONE = "SANDBOX_GONE"
_RENEWALS_PER_LIFETIME = 4


@dataclass(frozen=True)
class Offer:
    """What can be said of a vendor without importing its SDK. Called with a Site, it gives the provider."""

    title: str
    name: str  # of its extra, and of its module in `vendors`
    sdk: str  # a module that the extra installs
    variables: Sequence[str]  # of the server, all needed; the first holds the key
    description: str
    limits: Sequence[str]
    refusal: Callable[[pb.Sandbox, Site], str]  # what it cannot do with these settings, if anything
    remedy: Callable[[Site], str] = lambda _: ""  # what else the server lacks, if anything
    suspend_keeps: pb.Provider.Kept.ValueType = pb.Provider.DISK

    def __call__(self, site: Site) -> "RemoteProvider":
        return RemoteProvider(self, site)


class RemoteProvider:
    def __init__(self, offer: Offer, site: Site) -> None:
        self._offer = offer
        self._site = site
        self._folder = site.config.remote_folder
        self.agents_folder = f"{self._folder}/agents"
        self._loaded: Vendor | None = None
        self._live: dict[str, RemoteSandbox] = {}

    def _remedy(self) -> str:
        try:
            installed = importlib.util.find_spec(self._offer.sdk) is not None
        except ModuleNotFoundError:
            installed = False
        steps = [] if installed else [f"Run `pip install 'sandlot[{self._offer.name}]'`."]
        if unset := [name for name in self._offer.variables if not self._site.environ.get(name, "").strip()]:
            steps.append(f"Set {', '.join(unset)} for the server.")
        return " ".join([*steps, self._offer.remedy(self._site)]).strip()

    async def describe(self) -> pb.Provider:
        remedy = self._remedy()
        return pb.Provider(
            description=self._offer.description,
            available=not remedy,
            remedy=remedy,
            isolates=True,
            keeps_key_outside=True,
            limits=self._offer.limits,
            networks=[pb.Sandbox.MODEL_ONLY, pb.Sandbox.ALLOW_LIST, pb.Sandbox.OPEN],
            images=True,
            suspend_keeps=self._offer.suspend_keeps,
        )

    def settle(self, sandbox: pb.Sandbox) -> None:
        workspace = sandbox.workspace or f"{self._folder}/sandboxes/{sandbox.id}/workspace"
        sandbox.workspace = "/" + posixpath.normpath(workspace).lstrip("/")
        if not workspace.startswith("/") or "\0" in workspace or sandbox.workspace == "/":
            raise InvalidArgument(
                "BAD_CWD",
                f"cwd {workspace[:300]!r} cannot be a workspace. Give the full path of a folder in the "
                "sandbox, or no cwd for an empty one.",
            )
        if refusal := self._offer.refusal(sandbox, self._site):
            raise InvalidArgument("NOT_ENFORCEABLE", f"{self._offer.title} {refusal}")

    async def _vendor(self) -> Vendor:
        if self._loaded is None:
            # Without a key, some SDKs look for one on the machine or its network.
            if remedy := self._remedy():
                raise FailedPrecondition(
                    "PROVIDER_UNAVAILABLE", f"{self._offer.title} is not set up. {remedy}"
                )
            target = f"sandlot_server.sandboxes.vendors.{self._offer.name}:Vendor"
            make = await anyio.to_thread.run_sync(pkgutil.resolve_name, target)
            with self._asking(None):
                self._loaded = self._loaded or make(self._site)
        return self._loaded

    @contextlib.contextmanager
    def _asking(self, vendor: Vendor | None, *, may_be_gone: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as group:
            error = first_cause(group)
            if isinstance(error, SandlotError):
                raise error from None
            title, variables = self._offer.title, self._offer.variables
            said = str(error).strip() or type(error).__name__
            for name in variables[:1]:
                said = said.replace(self._site.environ[name].strip(), "***")
            said = " ".join(said.split())[:500]
            failure = "gone" if isinstance(error, Gone) else vendor.classify(error) if vendor else "refused"
            if failure == "key":
                check = " and ".join(variables) or "its credentials and their rights"
                message = f"{title} did not accept the server's key ({said}). Check {check}."
                raise FailedPrecondition("PROVIDER_KEY_REFUSED", message) from None
            if failure == "gone" and may_be_gone:
                raise FailedPrecondition(
                    _GONE, f"{title} no longer has the sandbox. Use a new one."
                ) from None
            if failure == "other":
                raise Unavailable("PROVIDER_FAILED", f"{title} failed: {said}. Try again.") from None
            message = f"{title} refused: {said}. Check the sandbox's image and limits, and the account."
            raise FailedPrecondition("SANDBOX_FAILED", message) from None

    async def create(self, sandbox: pb.Sandbox) -> str:
        vendor = await self._vendor()
        with self._asking(vendor, may_be_gone=False):
            return await vendor.create(sandbox)

    async def sweep(self, attempt: pb.Sandbox, keep: str) -> None:
        """Destroys what a `create` made, unless that is `keep`."""
        vendor = await self._vendor()
        with _unless_gone(), self._asking(vendor):
            for external_id in await vendor.find(attempt.external_id):
                if external_id != keep:
                    await vendor.destroy(pb.Sandbox(id=attempt.id, external_id=external_id))

    async def connect(self, sandbox: pb.Sandbox) -> RemoteSandbox | None:
        if sandbox.id not in self._live:
            with _unless_gone():
                opened = RemoteSandbox(sandbox.workspace, functools.partial(self._start_helper, sandbox))
                await opened.connect()
                self._live[sandbox.id] = opened
        return self._live.get(sandbox.id)

    async def _start_helper(self, sandbox: pb.Sandbox) -> Connection:
        vendor, code = await self._vendor(), await anyio.to_thread.run_sync(bundle)
        with self._asking(vendor):
            await vendor.wake(sandbox)
        argv = ["python3", "-I", "-S", "-X", "utf8", "-c", code.boot, f"{self._folder}/helper-{code.digest}"]
        argv += [self._folder, sandbox.id, sandbox.workspace]

        async def run(link: Link, stdio: Stdio) -> None:
            with self._asking(vendor):
                async with (
                    in_background(link.keep_alive),
                    in_background(lambda: self._renew(vendor, sandbox)),
                ):
                    await vendor.run(sandbox, argv, stdio)

        connection = Connection(code, run)
        try:
            await connection.started()
        except BaseException:
            await connection.aclose()
            raise
        return connection

    async def _renew(self, vendor: Vendor, sandbox: pb.Sandbox) -> None:
        interval = self._site.config.lifetime_seconds / _RENEWALS_PER_LIFETIME
        while True:
            try:
                with self._asking(vendor), anyio.fail_after(max(interval, 10)):
                    await vendor.renew(sandbox)
            except SandlotError as error:
                log.warning(
                    "could not renew a sandbox", extra={"sandbox_id": sandbox.id, "error": error.message}
                )
            await anyio.sleep(interval)

    async def disconnect(self, sandbox: pb.Sandbox) -> None:
        if live := self._live.pop(sandbox.id, None):
            await live.stop()

    async def _disconnect(self, sandbox: pb.Sandbox) -> Vendor:
        await self.disconnect(sandbox)
        return await self._vendor()

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        vendor = await self._disconnect(sandbox)
        with _unless_gone(), self._asking(vendor):
            await vendor.suspend(sandbox)

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        vendor = await self._disconnect(sandbox)
        with _unless_gone(), self._asking(vendor):
            await vendor.destroy(sandbox)

    async def delete_home(self, sandbox: pb.Sandbox, session_id: str) -> None:
        was_running = sandbox.id in self._live
        try:
            with _unless_gone():
                if live := await self.connect(sandbox):
                    await (await live.connect()).call("delete_home", object, session_id=session_id)
        finally:
            if not was_running:
                with anyio.CancelScope(shield=True):
                    await self.suspend(sandbox)

    async def aclose(self) -> None:
        while self._live:
            await self._live.popitem()[1].stop()
        if self._loaded:
            await self._loaded.aclose()


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except FailedPrecondition as error:
        if error.reason != _GONE:
            raise
