"""Daytona's version 2 API, and the toolbox inside its sandboxes."""

import base64
import json
import time

from aiohttp import web

from tests.support.hosted.cloud import KEY, Cloud, streaming

_TOKEN = "token-of-the-sandbox"
_PROCESS = "/toolbox/{id}/processes/{process}"
_TIME = "2099-01-01T00:00:00Z"


class StandIn(Cloud):
    @property
    def environ(self):
        return {"DAYTONA_API_KEY": KEY, "DAYTONA_V2_API_URL": self.url}

    def has_key(self, request):
        keys = (KEY, _TOKEN) if request.path.startswith("/toolbox/") else (KEY,)
        return request.headers.get("authorization", "").removeprefix("Bearer ") in keys

    def error(self, status, message):
        code = {401: "UNAUTHORIZED", 404: "NOT_FOUND", 409: "CONFLICT"}[status]
        return web.json_response({"code": code, "message": message, "statusCode": status}, status=status)

    def routes(self):
        return [
            web.post("/sandboxes", self.create),
            web.get("/sandboxes/batch-wait", self.read_many),
            web.get("/sandboxes/search", self.search),
            web.get("/sandboxes/{id}", self.get),
            web.delete("/sandboxes/{id}", self.delete),
            web.post("/sandboxes/{id}/{change:start|stop}", self.change),
            web.post("/sandboxes/{id}/{token:.*token.*}", self.mint),
            web.patch("/sandboxes/{id}/lifecycle-policy", self.set_lifecycle),
            web.post("/toolbox/{id}/processes", self.start_process),
            web.get(f"{_PROCESS}/logs", self.logs),
            web.post(f"{_PROCESS}/stdin", self.stdin),
            web.post(f"{_PROCESS}/signals", self.kill),
            web.delete(_PROCESS, self.kill),
        ]

    def _box(self, request):
        return self.boxes[request.match_info["id"]]

    def _command(self, request):
        return self._box(request).commands[int(request.match_info["process"])]

    def _detail(self, box):
        return {
            "id": box.id,
            "name": box.id,
            "status": "running" if box.running else "stopped",
            "class": "linux",
            "labels": box.labels,
            "cpu": 1,
            "cores_max": 1,
            "memory_mib": 1024,
            "disk_mib": 1024,
            "port_map": [],
            "region_id": "one",
            "persistent": True,
            "toolbox_proxy_url": f"{self.url}/toolbox",
        }

    async def search(self, request):
        found = self.labelled(json.loads(request.query["labels"]))
        return web.json_response(
            {"sandboxes": list(map(self._detail, found)), "total": len(found), "total_relation": "eq"}
        )

    async def create(self, request):
        asked = await request.json()
        policy = asked["lifecycle_policy"]
        box = self.add(
            labels=asked["labels"],
            offline=asked["network_policy"]["block_all"],
            image=asked.get("image"),
            cpus=asked.get("cores_max"),
            memory_mib=asked.get("memory_max_mib"),
            keeps_files=asked.get("persistent") and policy["on_timeout"] != "delete",
            lifetime=policy["timeout_seconds"],
        )
        return web.json_response(self._detail(box), status=201)

    async def get(self, request):
        return web.json_response(self._detail(self._box(request)))

    async def read_many(self, request):
        ids = request.query["ids"].split(",")
        return web.json_response(
            {"sandboxes": [self._detail(self.boxes[id]) for id in ids if id in self.boxes]}
        )

    async def delete(self, request):
        await self.destroy(self._box(request))
        return web.json_response({}, status=202)

    async def change(self, request):
        box = self._box(request)
        if box.running == (request.match_info["change"] == "start"):
            return self.error(409, "it is in that state already")
        if box.running:
            await self.stop(box)
        else:
            self.start(box)
        return web.json_response(self._detail(box), status=202)

    async def mint(self, request):
        return web.json_response(
            {"access_token": _TOKEN, "token_type": "Bearer", "expires_at": _TIME, "operations": []},
            status=201,
        )

    async def set_lifecycle(self, request):
        box, seconds = self._box(request), (await request.json())["timeout_seconds"]
        box.deadline = time.time() + seconds
        policy = {"timeout_seconds": seconds, "wake_on_request": False}
        return web.json_response({"id": box.id, "lifecycle_policy": policy})

    async def start_process(self, request):
        asked = await request.json()
        command = await self.run(self._box(request), asked["argv"])
        command.cursor = 0
        fields = {"createdAt": _TIME, "cwd": "/", "kind": "exec", "state": "running", "truncatedHead": False}
        fields |= {"keepLogs": asked["keepLogs"], "stdin": asked["stdin"]}
        return web.json_response({"id": str(command.id), **fields}, status=201)

    async def logs(self, request):
        command = self._command(request)
        assert int(request.query.get("cursor", 0)) == command.cursor
        response = await streaming(request, "text/event-stream")

        async def send(kind, **fields):
            command.cursor += 1
            data = json.dumps({"cursor": str(command.cursor), **fields})
            await response.write(f"event: {kind}\ndata: {data}\n\n".encode())

        async for name, data in command.output():
            await send(
                "log", channel=name, data=data.decode(), encoding="text", seq=command.cursor, timestamp=1
            )
        await send("eof")
        return response

    async def stdin(self, request):
        await self._command(request).write(base64.b64decode((await request.json())["data"]))
        return web.Response(status=204)

    async def kill(self, request):
        self._command(request).kill()
        return web.Response(status=204)
