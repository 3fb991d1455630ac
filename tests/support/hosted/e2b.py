"""E2B's API, and the process service inside its sandboxes, which speaks the Connect protocol."""

import base64
import json
import time
from urllib.parse import parse_qsl

from aiohttp import web

from tests.support.hosted.cloud import KEY, Cloud, streaming

_TOKEN = "token-of-the-sandbox"


def _envelope(message, flags=0):
    body = json.dumps(message).encode()
    return bytes([flags]) + len(body).to_bytes(4) + body


class StandIn(Cloud):
    has_filesystem_pause = True
    guest_was_unresponsive = False  # at the pause

    @property
    def environ(self):
        return {"E2B_API_KEY": KEY, "E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url}

    def has_key(self, request):
        if request.path.startswith(("/process.", "/health")):
            return request.headers.get("x-access-token") == _TOKEN
        return request.headers.get("x-api-key") == KEY

    def error(self, status, message):
        return web.json_response({"code": status, "message": message}, status=status)

    def routes(self):
        return [
            web.post("/v2/sandboxes", self.create),
            web.get("/v2/sandboxes", self.search),
            web.post("/v2/sandboxes/{id}/connect", self.connect),
            web.post("/sandboxes/{id}/timeout", self.set_timeout),
            web.post("/sandboxes/{id}/pause", self.pause),
            web.delete("/sandboxes/{id}", self.kill),
            web.post("/process.Process/Start", self.start_process),
            web.post("/process.Process/{call}", self.tell_process),
        ]

    def _describe(self, box, status):
        fields = {"templateID": "base", "clientID": "one", "envdVersion": "0.6.0", "envdAccessToken": _TOKEN}
        return web.json_response({"sandboxID": box.id, **fields}, status=status)

    async def create(self, request):
        asked = await request.json()
        box = self.add(
            labels=asked.get("metadata", {}),
            offline=asked.get("allow_internet_access") is False,
            image=asked["templateID"],
            cpus=asked.get("cpuCount"),
            memory_mib=asked.get("memoryMB"),
            keeps_files=asked.get("autoPause", False),
            lifetime=asked.get("timeout", 15),
        )
        return self._describe(box, 201)

    async def search(self, request):
        fields = {"templateID": "base", "clientID": "one", "envdVersion": "0.6.0", "state": "running"}
        fields |= dict.fromkeys(("startedAt", "endAt"), "2099-01-01T00:00:00Z")
        fields |= dict.fromkeys(("cpuCount", "memoryMB", "diskSizeMB"), 1)
        fields |= dict.fromkeys(("pausedRetentionSeconds", "expiresAt"))
        found = self.labelled(dict(parse_qsl(request.query["metadata"])))
        return web.json_response([{"sandboxID": box.id, **fields} for box in found])

    async def connect(self, request):
        if self.guest_was_unresponsive and (await request.json()).get("memory") is not False:
            refusal = {
                "code": 409,
                "message": "no",
                "error_code": "sandbox_snapshot_guest_agent_unresponsive",
            }
            return web.json_response(refusal, status=409)
        box = self.boxes[request.match_info["id"]]
        box.lifetime = (await request.json())["timeout"]
        self.start(box)
        return self._describe(box, 200)

    async def set_timeout(self, request):
        self.boxes[request.match_info["id"]].deadline = time.time() + (await request.json())["timeout"]
        return web.Response(status=204)

    async def pause(self, request):
        box = self.boxes[request.match_info["id"]]
        if (await request.json()).get("memory") is False and not self.has_filesystem_pause:
            return self.error(400, "snapshot_filesystem_only_disabled")
        if not box.running:
            return self.error(409, "already paused")
        await self.stop(box)
        return web.Response(status=204)

    async def kill(self, request):
        await self.destroy(self.boxes[request.match_info["id"]])
        return web.Response(status=204)

    async def start_process(self, request):
        asked = json.loads((await request.read())[5:])
        assert asked["stdin"]
        assert "connect-timeout-ms" not in request.headers
        # Not as a login shell, whose profile is this machine's.
        argv = [asked["process"]["cmd"], *(word for word in asked["process"]["args"] if word != "-l")]
        command = await self.run(self.boxes[request.headers["e2b-sandbox-id"]], argv)
        response = await streaming(request, "application/connect+json")
        await response.write(_envelope({"event": {"start": {"pid": command.id}}}))
        async for name, data in command.output():
            await response.write(_envelope({"event": {"data": {name: base64.b64encode(data).decode()}}}))
        end = {"exitCode": command.process.returncode, "exited": True}
        await response.write(_envelope({"event": {"end": end}}) + _envelope({}, flags=2))
        return response

    async def tell_process(self, request):
        asked = await request.json()
        command = self.boxes[request.headers["e2b-sandbox-id"]].commands[asked["process"]["pid"]]
        if request.match_info["call"] == "SendInput":
            await command.write(base64.b64decode(asked["input"]["stdin"]))
        else:
            assert asked["signal"] == "SIGNAL_SIGKILL"
            command.kill()
        return web.json_response({})
