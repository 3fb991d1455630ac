"""Freestyle's API for virtual machines, with real pseudo-terminals.

Sandlot has its own client for it, so test_freestyle.py holds this to the vendor's JavaScript SDK.
"""

import asyncio
import contextlib
import re
import time

from aiohttp import web

from tests.support.hosted.cloud import KEY, Cloud

_VM = "/v5/vms/{id}"
_ON_A_TERMINAL = (
    "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(['sh', '-c', sys.argv[1]])))"
)


class StandIn(Cloud):
    def __init__(self):
        super().__init__()
        self.requests = []  # the shape of each

    @property
    def environ(self):
        return {"FREESTYLE_API_KEY": KEY, "FREESTYLE_API_URL": self.url}

    def has_key(self, request):
        return request.headers.get("authorization") == f"Bearer {KEY}"

    def error(self, status, message):
        return web.json_response({"code": str(status), "message": message}, status=status)

    def routes(self):
        def noting(handler):
            async def handle(request):
                body = await request.json() if request.can_read_body else {}
                route = request.match_info.route.resource.canonical
                self.requests.append((request.method, route, *sorted({*body, *request.query})))
                return await handler(request)

            return handle

        table = [
            (web.post, "/v5/vms", self.create),
            (web.get, _VM, self.get),
            (web.patch, _VM, self.update),
            (web.delete, _VM, self.delete),
            (web.post, f"{_VM}/start", self.resume),
            (web.post, f"{_VM}/pause", self.pause),
            (web.get, f"{_VM}/pty", self.open_terminal),
            (web.get, f"{_VM}/pty/sessions", self.list_terminals),
            (web.delete, f"{_VM}/pty/sessions/{{session}}", self.close_terminal),
        ]
        return [verb(path, noting(handler)) for verb, path, handler in table]

    def _box(self, request):
        name = request.match_info["id"]
        return next((box for box in self.boxes.values() if box.slug == name), None) or self.boxes[name]

    def _used(self, box):
        return box.used + (time.time() - box.started if box.running else 0)

    def _describe(self, box):
        state = "running" if box.running else "paused"
        fields = {"id": box.id, "slug": box.slug, "state": state, "metadata": box.labels}
        return web.json_response(fields | {"totalRunSeconds": int(self._used(box))})

    async def stop(self, box):
        used = self._used(box)
        await super().stop(box)
        box.used = used

    async def create(self, request):
        asked = await request.json()
        assert (
            re.fullmatch("[a-z0-9-]{1,63}", asked["slug"]) and max(map(len, asked["metadata"].values())) < 64
        )
        box = self.add(
            labels=asked["metadata"],
            offline=not asked["firewall"]["rules"],
            image=asked["snapshotId"],
            lifetime=asked["maxRunTotalSeconds"],
        )
        box.slug, box.used, box.budget, box.terminals = asked["slug"], 0, box.lifetime, {}
        return self._describe(box)

    async def get(self, request):
        return self._describe(self._box(request))

    async def update(self, request):
        box = self._box(request)
        box.budget = (await request.json())["maxRunTotalSeconds"]
        box.deadline = time.time() + box.budget - self._used(box)
        return self._describe(box)

    async def delete(self, request):
        await self.destroy(self._box(request))
        return web.Response(status=204)

    async def resume(self, request):
        box = self._box(request)
        if box.used >= box.budget:
            return self.error(409, "its runtime budget is spent")
        self.start(box)
        box.deadline = time.time() + box.budget - box.used
        return self._describe(box)

    async def pause(self, request):
        await self.stop(box := self._box(request))
        return self._describe(box)

    async def list_terminals(self, request):
        return web.json_response({"sessions": [{"sessionId": each} for each in self._box(request).terminals]})

    async def close_terminal(self, request):
        session_id = int(request.match_info["session"])
        self._box(request).terminals.pop(session_id).kill()  # what runs on it is hung up on
        return web.json_response({"sessionId": session_id})

    async def open_terminal(self, request):
        box = self._box(request)
        command = await self.run(box, ["python3", "-c", _ON_A_TERMINAL, request.query["exec"]])
        box.terminals[command.id] = command
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_json({"type": "sessionInfo", "sessionId": command.id})

        async def type_in():
            async for message in socket:
                if message.type is message.type.BINARY:
                    await command.write(message.data)

        typing = asyncio.create_task(type_in())
        try:
            async for _, data in command.output():
                await socket.send_bytes(data)
            await socket.send_json({"type": "exited", "exitCode": command.process.returncode})
        finally:
            typing.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await typing
        return socket
