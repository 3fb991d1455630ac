"""Stands in for a node, in front of a real kube-apiserver.

Every request goes on to that server with the caller's token, so it validates, admits and authorizes each one.
This runs a pod's command, reports its phase, and serves exec.
"""

import asyncio
import contextlib
import json
import secrets
import ssl

import aiohttp
from aiohttp import web

from sandlot_server.config.schema import MIB
from tests.support.hosted.cloud import Cloud
from tests.support.kube_apiserver import run_api_server

NAMESPACE = "sandlot-sandboxes"
CORE = f"/api/v1/namespaces/{NAMESPACE}"
POLICIES = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
MISSING_IMAGE = "missing"
RULES = [
    {
        "apiGroups": [""],
        "resources": ["pods", "persistentvolumeclaims"],
        "verbs": ["create", "get", "delete"],
    },
    {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create", "get"]},
    {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": ["create", "delete"]},
]
_CHANNELS = {"stdout": b"\1", "stderr": b"\2"}


class StandIn(Cloud):
    environ = {}  # noqa: RUF012

    @contextlib.contextmanager
    def serving(self):
        with run_api_server() as self.api, super().serving():
            self.api.namespace(NAMESPACE)
            rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}"
            named = {"metadata": {"name": "sandlot"}}
            self.api.create(f"{CORE}/serviceaccounts", named)
            self.api.create(f"{rbac}/roles", {**named, "rules": RULES})
            subjects = [{"kind": "ServiceAccount", "name": "sandlot", "namespace": NAMESPACE}]
            role = {"kind": "Role", "name": "sandlot"}
            self.api.create(f"{rbac}/rolebindings", {**named, "roleRef": role, "subjects": subjects})
            self.config = self.config_with(self.api.token_of(NAMESPACE, "sandlot"))
            yield self

    def config_with(self, token):
        settings = json.loads(self.api.kubeconfig_for(token).read_text())
        settings["clusters"][0]["cluster"] = {"server": self.url}
        (path := self.folder / f"kubeconfig-{secrets.token_hex(4)}").write_text(json.dumps(settings))
        return self.config | {
            "images": {"kubernetes": "python:3.13"},
            "kubernetes": {"kubeconfig": str(path)},
        }

    @contextlib.asynccontextmanager
    async def listening(self):
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self.api.ca_file))
        self._holds = {}
        async with (
            aiohttp.ClientSession(self.api.url, connector=connector) as self._http,
            super().listening(),
        ):
            yield

    def has_key(self, request):
        return True  # the API server decides

    def routes(self):
        return [web.get(f"{CORE}/pods/{{name}}/exec", self.exec), web.route("*", "/{path:.*}", self.forward)]

    async def _ask(self, request):
        url = (
            request.rel_url.update_query(fieldValidation="Strict")
            if request.method == "POST"
            else request.rel_url
        )
        headers = {
            name: request.headers[name]
            for name in ("authorization", "content-type")
            if name in request.headers
        }
        async with self._http.request(
            request.method, url, data=await request.read(), headers=headers
        ) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type="application/json")

    async def _as_cluster(self, method, path, body=None):
        headers = {"authorization": f"Bearer {self.api.token}"}
        if method == "PATCH":
            headers["content-type"] = "application/merge-patch+json"
        async with self._http.request(method, path, json=body, headers=headers) as reply:
            return await reply.json()

    async def forward(self, request):
        reply = await self._ask(request)
        if reply.status < 300:
            kind, _, name = request.path.removeprefix(f"{CORE}/").partition("/")
            if (request.method, kind) == ("POST", "pods"):
                await self._start_pod(json.loads(reply.body))
            elif (request.method, kind) == ("DELETE", "pods") and name in self.boxes:
                await self.stop(self.boxes[name])
            elif (request.method, kind) == ("DELETE", "persistentvolumeclaims"):
                await self._release(name)
                if name in self.boxes:
                    await self.destroy(self.boxes[name])
        return reply

    async def _release(self, claim):
        path = f"{CORE}/persistentvolumeclaims/{claim}"
        await self._as_cluster("DELETE", path)
        await self._as_cluster("PATCH", path, {"metadata": {"finalizers": None}})

    async def destroy(self, box):
        await super().destroy(box)
        await self._as_cluster("DELETE", f"{CORE}/pods/{box.id}")
        await self._release(box.id)

    async def _start_pod(self, pod):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]

        async def report(**status):
            await self._as_cluster("PATCH", f"{CORE}/pods/{name}/status", {"status": status})

        if container["image"] == MISSING_IMAGE:
            state = {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}
            fields = {
                "name": container["name"],
                "image": "",
                "imageID": "",
                "ready": False,
                "restartCount": 0,
            }
            return await report(containerStatuses=[{"state": state, **fields}])
        policy = (await self._as_cluster("GET", f"{POLICIES}/{name}"))["spec"]
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        limits = container["resources"].get("limits", {})
        box = self.add(
            name,
            labels=pod["metadata"]["annotations"],
            offline="Egress" in policy["policyTypes"] and not policy.get("egress"),
            image=container["image"],
            cpus=limits.get("cpu", "").isdigit() and int(limits["cpu"]),
            memory_mib=int(limits.get("memory", 0)) // MIB,
        )
        main = await self.run(box, [*container["command"], *container["args"]])

        async def hold():
            await main.process.wait()
            if box.running:
                await report(phase="Succeeded")
                await self.stop(box)

        self._holds[name] = asyncio.create_task(hold())
        return await report(phase="Running")

    async def exec(self, request):
        reply = await self._ask(request)
        if b"does not have a host assigned" not in reply.body:  # which it says once all else is in order
            return reply
        command = await self.run(self.boxes[request.match_info["name"]], request.query.getall("command"))
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)

        async def feed():
            async for message in socket:
                assert message.data[0] == 0
                await command.write(message.data[1:])
            command.process.stdin.close()

        feeding = asyncio.create_task(feed())
        try:
            async for name, data in command.output():
                await socket.send_bytes(_CHANNELS[name] + data)
            status = "Failure" if command.process.returncode else "Success"
            await socket.send_bytes(b"\3" + json.dumps({"status": status}).encode())
            await socket.close()
        finally:
            feeding.cancel()
            command.process.stdin.close()
        return socket
