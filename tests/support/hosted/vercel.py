"""Vercel's Sandbox API. A sandbox has one session here, whose id is its name."""

import asyncio
import base64
import json

from aiohttp import web

from tests.support.hosted.cloud import KEY, Cloud, streaming

_SESSION = "/v2/sandboxes/sessions/{id}"


class StandIn(Cloud):
    @property
    def environ(self):
        ids = {"VERCEL_TEAM_ID": "team_one", "VERCEL_PROJECT_ID": "prj_one"}
        return {"VERCEL_TOKEN": KEY, "VERCEL_SANDBOX_API_URL": self.url, **ids}

    def has_key(self, request):
        return (
            request.headers.get("authorization") == f"Bearer {KEY}" and request.query["teamId"] == "team_one"
        )

    def error(self, status, message):
        status = 403 if status == 401 else status
        return web.json_response({"error": {"code": str(status), "message": message}}, status=status)

    def routes(self):
        return [
            web.post("/v3/sandboxes", self.create),
            web.get("/v2/sandboxes/{id}", self.get),
            web.delete("/v2/sandboxes/{id}", self.delete),
            web.post(f"{_SESSION}/stop", self.stop_session),
            web.post(f"{_SESSION}/extend-timeout", self.extend),
            web.post(f"{_SESSION}/cmd", self.start_command),
            web.get(f"{_SESSION}/cmd/{{command}}/logs", self.logs),
            web.post(f"{_SESSION}/cmd/{{command}}/stdin", self.stdin),
            web.post(f"{_SESSION}/cmd/{{command}}/kill", self.kill),
        ]

    def _box(self, request):
        return self.boxes[request.match_info["id"]]

    def _command(self, request):
        return self._box(request).commands[int(request.match_info["command"])]

    def _describe(self, box):
        status = "running" if box.running else "stopped"
        times = {"startedAt": int(box.started * 1000), "timeout": int((box.deadline - box.started) * 1000)}
        sandbox = {"name": box.id, "currentSessionId": box.id, "status": status}
        return web.json_response({"sandbox": sandbox, "session": {"id": box.id, "status": status, **times}})

    def _describe_command(self, request, command):
        fields = {"name": "", "args": [], "cwd": "/", "sessionId": request.match_info["id"], "startedAt": 1}
        return web.json_response({"command": {"id": str(command.id), **fields}})

    async def create(self, request):
        asked = await request.json()
        box = self.add(
            asked["name"],
            labels=asked["tags"],
            offline=asked.get("networkPolicy", {}).get("mode") == "deny-all",
            image=asked.get("image"),
            cpus=asked.get("resources", {}).get("vcpus"),
            memory_mib=asked.get("resources", {}).get("memory"),
            keeps_files=asked.get("persistent", False),
            lifetime=asked["timeout"] / 1000,
        )
        return self._describe(box)

    async def get(self, request):
        box = self._box(request)
        if request.query.get("resume") == "true" and not box.running:
            self.start(box)
        return self._describe(box)

    async def delete(self, request):
        assert request.query["deleteOrphanSnapshots"] == "true"
        await self.destroy(box := self._box(request))
        return self._describe(box)

    async def stop_session(self, request):
        await self.stop(box := self._box(request))
        return self._describe(box)

    async def extend(self, request):
        self._box(request).deadline += (await request.json())["duration"] / 1000
        return self._describe(self._box(request))

    async def start_command(self, request):
        asked = await request.json()
        assert asked["attachStdin"]
        command = await self.run(self._box(request), [asked["command"], *asked["args"]])
        command.log, command.written, command.following = [], 0, asyncio.Lock()
        return self._describe_command(request, command)

    async def logs(self, request):
        """From the start each time."""
        command = self._command(request)
        response = await streaming(request, "application/x-ndjson")
        async with command.following:
            await response.write(b"".join(command.log))
            async for name, data in command.output():
                command.log.append(json.dumps({"stream": name, "data": data.decode()}).encode() + b"\n")
                await response.write(command.log[-1])
        command.log.clear()
        return response

    async def stdin(self, request):
        command, asked = self._command(request), await request.json()
        data = base64.b64decode(asked.get("data", ""))
        assert asked.get("offset", command.written) == command.written
        command.written += len(data)
        await command.write(data)
        return web.json_response({"bytesWritten": command.written})

    async def kill(self, request):
        self._command(request).kill()
        return self._describe_command(request, self._command(request))
