"""A real kube-apiserver and its etcd on loopback. It validates, admits and authorizes; no pod ever runs."""

import json
import secrets
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.programs import free_port, from_conda
from tests.support.server import until


class ApiServer:
    def __init__(self, folder):
        self.url = f"https://127.0.0.1:{free_port()}"
        self.token = secrets.token_hex(16)  # an administrator's
        self.ca_file = folder / "certs" / "apiserver.crt"
        self._folder = folder
        self.kubeconfig = self.kubeconfig_for(self.token)

    def call(self, method, path, body=None, *, user=None, token=None):
        """Returns the response. `user` is somebody to act as."""
        headers = {"authorization": f"Bearer {token or self.token}"} | (
            {"impersonate-user": user} if user else {}
        )
        trust = ssl.create_default_context(cafile=self.ca_file)
        return httpx.request(
            method, self.url + path, json=body, headers=headers, verify=trust, trust_env=False, timeout=60
        )

    def create(self, path, body):
        response = self.call("POST", path, body)
        assert response.status_code == 201, response.text
        return response.json()

    def namespace(self, name):
        """Makes one that enforces the `restricted` standard, with the account that a controller would add."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
        return name

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.create(path, {"spec": {}})["status"]["token"]

    def kubeconfig_for(self, token):
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (path := self._folder / f"kubeconfig-{secrets.token_hex(4)}").touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def is_ready(self):
        with suppress(OSError, httpx.TransportError):
            return self.call("GET", "/readyz").status_code == 200
        return False


@contextmanager
def run_api_server():
    etcd, apiserver = from_conda("etcd", "etcd"), from_conda("kube-apiserver", "kubernetes-server")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandlot-kube-")))
        log = stack.enter_context((folder / "log").open("w"))
        api = ApiServer(folder)
        (folder / "tokens.csv").write_text(f"{api.token},admin,admin,system:masters\n")
        (folder / "accounts.key").write_bytes(
            rsa.generate_private_key(65537, 2048).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )

        def start(program, flags):
            process = subprocess.Popen([program, *flags.split()], cwd=folder, env={}, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        processes = [
            start(
                etcd,
                f"""--data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients}
                --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
                --initial-cluster=default={peers}""",
            ),
            start(
                apiserver,
                f"""--etcd-servers={clients} --cert-dir=certs --bind-address=127.0.0.1
                --secure-port={api.url.rpartition(":")[2]} --advertise-address=127.0.0.1
                --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
                --token-auth-file=tokens.csv --authorization-mode=RBAC --service-account-issuer={api.url}
                --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key""",
            ),
        ]
        until(lambda: any(each.poll() is not None for each in processes) or api.is_ready())
        assert all(each.poll() is None for each in processes), (folder / "log").read_text()[-3000:]
        yield api
