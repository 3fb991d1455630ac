"""Freestyle, which has no SDK for Python. Only its terminals are live, so the helper runs on a raw one."""

import shlex
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import anyio

from sandlot import v1 as pb
from sandlot_server.config.proxies import proxy_for
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote import vendor
from sandlot_server.sandboxes.remote.vendor import Failure, Stdio

_STDIN_BYTES = 32 * 1024
_WAIT_SECONDS = 300
_POLL_SECONDS = 0.5
_MAX_LABEL_CHARS = 63
_IS_RAW = b"sandlot: the terminal is raw\n"
# A terminal has one output, so what the command writes to stderr is held back until it has ended.
_ON_A_RAW_TERMINAL = f"""stty raw -echo -iexten && printf %s {shlex.quote(_IS_RAW.decode())} || exit
exec 3>&1; said=$("$@" 2>&1 >&3 3>&-); printf '\\n%s\\n' "$said"
"""


class Vendor:
    def __init__(self, site: Site) -> None:
        self._lifetime = int(site.config.lifetime_seconds)
        self._url = (
            site.environ.get("FREESTYLE_API_URL", "https://api.freestyle.sh").strip().rstrip("/") + "/v5/vms"
        )
        url = urlsplit(self._url)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # each sandbox holds one connection open
            headers={"authorization": f"Bearer {site.environ['FREESTYLE_API_KEY'].strip()}"},
            proxy=proxy_for(url.scheme, url.hostname or "", url.port or 443, site.environ),
            timeout=aiohttp.ClientTimeout(total=_WAIT_SECONDS),
        )

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        async with self._http.request(method, self._url + path, json=body) as response:
            if not response.ok:
                said = (await response.text(errors="replace"))[:500]
                raise aiohttp.ClientResponseError(
                    response.request_info, (), status=response.status, message=said
                )
            return await response.json(content_type=None)

    async def _when_stable(self, sandbox: pb.Sandbox) -> Any:
        with anyio.fail_after(_WAIT_SECONDS):
            while (found := await self._call("GET", f"/{sandbox.external_id}"))["state"] in (
                "starting",
                "pausing",
            ):
                await anyio.sleep(_POLL_SECONDS)
        return found

    async def create(self, sandbox: pb.Sandbox) -> str:
        outward = {"action": "allow", "source": {}, "destination": {"public": True}}
        asked = {
            "slug": sandbox.external_id,
            "snapshotId": sandbox.image or None,
            "maxRunTotalSeconds": self._lifetime,
            "metadata": {name: value[:_MAX_LABEL_CHARS] for name, value in vendor.labels(sandbox).items()},
            "firewall": {"rules": [] if vendor.is_offline(sandbox) else [outward]},
        }
        return str((await self._call("POST", "", asked))["id"])

    async def find(self, name: str) -> Sequence[str]:
        return [(await self._call("GET", f"/{name}"))["id"]]

    async def wake(self, sandbox: pb.Sandbox) -> None:
        await self.renew(sandbox)  # one that has spent its time does not start
        if (await self._when_stable(sandbox))["state"] != "running":
            await self._call("POST", f"/{sandbox.external_id}/start")
            await self._when_stable(sandbox)

    async def run(self, sandbox: pb.Sandbox, argv: Sequence[str], stdio: Stdio) -> None:
        query = {"exec": shlex.join(["sh", "-c", _ON_A_RAW_TERMINAL, "sh", *argv])}
        path, session_id, greeting = f"/{sandbox.external_id}/pty", None, b""
        async with self._http.ws_connect(self._url + path, params=query, max_msg_size=0) as terminal:
            # Until then, the terminal would echo the input, and cut its lines short.
            async for message in terminal:
                if message.type is message.type.BINARY:
                    greeting += message.data
                else:
                    session_id = _control(message).get("sessionId", session_id)
                if _IS_RAW in greeting:
                    break
            before, is_raw, after = greeting.partition(_IS_RAW)
            stdio.stderr(before)
            stdio.stdout(after)

            async def close() -> None:
                await self._call("DELETE", f"{path}/sessions/{session_id}")

            async with stdio.feeding(terminal.send_bytes, _STDIN_BYTES, kill=close):
                async for message in terminal:
                    if message.type is message.type.BINARY:
                        stdio.stdout(message.data)
                    elif _control(message)["type"] == "exited":
                        await close()  # or Freestyle keeps its scrollback
                        return
                if is_raw:
                    raise ConnectionError("the terminal's connection was closed")

    async def renew(self, sandbox: pb.Sandbox) -> None:
        """Its limit is on all the time that it has ever run."""
        used = (await self._call("GET", f"/{sandbox.external_id}")).get("totalRunSeconds") or 0
        await self._call(
            "PATCH", f"/{sandbox.external_id}", {"maxRunTotalSeconds": int(used) + self._lifetime}
        )

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        """A pause keeps memory, so a helper that an earlier server has left is ended first."""
        if (await self._when_stable(sandbox))["state"] == "running":
            path = f"/{sandbox.external_id}"
            for session in (await self._call("GET", f"{path}/pty/sessions"))["sessions"]:
                await self._call("DELETE", f"{path}/pty/sessions/{session['sessionId']}")
            await self._call("POST", f"{path}/pause")

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        await self._call("DELETE", f"/{sandbox.external_id}")

    def classify(self, error: BaseException) -> Failure:
        return vendor.failure_of(error.status if isinstance(error, aiohttp.ClientResponseError) else None)

    async def aclose(self) -> None:
        await self._http.close()


def _control(message: aiohttp.WSMessage) -> Any:
    if message.type is not message.type.TEXT:
        raise ConnectionError(message.data)
    if (control := message.json())["type"] == "error":
        raise OSError(control["message"])
    return control
