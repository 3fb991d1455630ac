"""Real git servers on loopback: `git http-backend` behind a token, and OpenSSH."""

import base64
import getpass
import os
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.programs import find, free_port
from tests.support.repositories import commit_all, git, write
from tests.support.server import until

GIT_TOKEN = "token-of-the-git-server"


class Origin:
    """A bare repository, and the clone in which other people work on it."""

    def __init__(self, root, name, files, url):
        self.bare, self.clone, self.url = root / f"{name}.git", root / "clones" / name, url
        self.clone.mkdir(parents=True)
        write(self.clone, {"README": "a project\n", **files})
        commit_all(self.clone, init=["-b", "main"])
        git(root, "clone", "-q", "--bare", self.clone, self.bare)
        self.first = self.at("main")

    def git(self, *arguments):
        return git(self.bare, *arguments).decode().strip()

    def at(self, ref):
        return git(self.bare, "rev-parse", "-q", "--verify", ref, check=False).stdout.decode().strip()

    def commit(self, files, branch="main"):
        if self.at(branch):
            git(self.clone, "fetch", "-q", self.bare, branch)
            git(self.clone, "checkout", "-q", "--detach", "FETCH_HEAD")
        write(self.clone, {path: text for path, text in files.items() if text is not None})
        for path in [path for path, text in files.items() if text is None]:
            (self.clone / path).unlink()
        git(self.clone, "add", "-A")
        git(self.clone, "commit", "-qm", "someone else's")
        git(self.clone, "push", "-q", self.bare, f"HEAD:refs/heads/{branch}")
        return self.at(branch)

    def changed(self, ref, since=None):
        return self.git("diff", "--name-only", since or self.first, ref).split()

    def subjects(self, ref):
        return self.git("log", "--reverse", "--format=%s", f"{self.first}..{ref}").splitlines()


class HttpHost:
    def __init__(self, root):
        self.root, self.url = root, ""
        self.paths = []  # that were asked for
        self.moved = {}  # from a repository's path to an address

    def origin(self, name, files=()):
        return Origin(self.root, name, dict(files), f"{self.url}/{name}.git")


@contextmanager
def http_host(root):
    host = HttpHost(root)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            host.paths.append(path)
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            if target := host.moved.get(path.removesuffix("/info/refs")):
                return self.reply(301, {"Location": f"{target}/info/refs?{query}"})
            if login.partition(":")[2] != GIT_TOKEN:
                return self.reply(401, {"WWW-Authenticate": 'Basic realm="git"'})
            env = {"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": str(root), "GIT_HTTP_EXPORT_ALL": "1"}
            env |= {
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "REQUEST_METHOD": self.command,
                "REMOTE_USER": "x",
            }
            env |= {"CONTENT_TYPE": self.headers.get("Content-Type", "")}
            env |= {
                f"HTTP_{k.upper().replace('-', '_')}": self.headers.get(k, "")
                for k in ("Git-Protocol", "Content-Encoding")
            }
            done = subprocess.run(["git", "http-backend"], env=env, input=self.body(), capture_output=True)
            head, _, body = done.stdout.partition(b"\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
            return self.reply(int(headers.pop("Status", "200")[:3]), headers, body)

        do_POST = do_GET

        def body(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            while self.headers.get("Transfer-Encoding") and (size := int(self.rfile.readline(), 16)):
                data += self.rfile.read(size + 2)[:-2]
            return data

        def reply(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield host
        finally:
            server.shutdown()


def new_key(file):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", file], check=True)
    return file.with_suffix(".pub").read_text()


@contextmanager
def ssh_host(folder):
    """Gives the start of its addresses. `folder` gets `key`, which it accepts, and `known_hosts`."""
    sshd, port = find("sshd", "install the package openssh-server", ["/usr/sbin"]), free_port()
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {new_key(folder / 'host_key')}")
    only_git = f'restrict,command="HOME={folder} exec git-shell -c \\"$SSH_ORIGINAL_COMMAND\\""'
    (folder / "authorized").write_text(f"{only_git} {new_key(folder / 'key')}")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    options = {"ListenAddress": "127.0.0.1", "AuthorizedKeysFile": folder / "authorized", "StrictModes": "no"}
    options |= {"PidFile": "none", "UsePAM": "no", "PasswordAuthentication": "no", "SetEnv": f"HOME={folder}"}
    argv = [sshd, "-De", "-f", os.devnull, "-p", str(port), "-h", folder / "host_key"]
    argv += [f"-o{name}={value}" for name, value in options.items()]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(argv, env={}) as process:
        try:
            until(listens, 20)
            yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        finally:
            process.kill()
