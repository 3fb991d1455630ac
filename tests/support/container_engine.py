"""A real Docker or podman engine of the test's own, with an image made from this machine's programs.

It has its own socket, folders and control groups, and mount, process and network namespaces that end with it.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import httpx
import pytest

IMAGE = "localhost/sandlot-test:1"

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PACKAGES = {
    "docker": {"dockerd": "docker.io", "busybox": "busybox-static"},
    "podman": {"podman": "podman", "runc": "runc", "catatonit": "catatonit", "busybox": "busybox-static"},
}
_COMMANDS = {
    "docker": "dockerd --data-root $D/data --exec-root $D/run --pidfile $D/pid -H unix://$D/api.sock "
    "--iptables=false --ip6tables=false --ip-masq=false --exec-opt native.cgroupdriver=cgroupfs",
    "podman": "podman --root $D/data --runroot $D/run --tmpdir $D/tmp --runtime runc "
    "--cgroup-manager cgroupfs --events-backend file --network-config-dir $D/net "
    "system service -t 0 unix://$D/api.sock",
}


def require(programs):
    for program, package in programs.items():
        if not shutil.which(program, path=_PATH):
            pytest.fail(f"{program} is missing: install the package {package}", pytrace=False)


class Engine:
    def __init__(self, folder):
        self.environ = {"DOCKER_HOST": f"unix://{folder}/api.sock"}
        transport = httpx.HTTPTransport(uds=f"{folder}/api.sock")
        self.api = httpx.Client(transport=transport, base_url="http://engine", timeout=60)

    def containers(self):
        return self.api.get("/containers/json?all=1").json()


@contextlib.contextmanager
def run_engine(kind):
    require(_PACKAGES[kind] | {"setpriv": "util-linux"})
    if os.geteuid():
        pytest.fail("starting a container engine needs root", pytrace=False)
    with tempfile.TemporaryDirectory(prefix="engine") as name, _cgroups(Path(name).name) as groups:
        folder = Path(name)
        with (folder / "log").open("wb") as log:
            environ = {"PATH": _PATH, "D": name, "HOME": name}
            process = subprocess.Popen(
                _confined(_COMMANDS[kind], groups), env=environ, cwd=folder, stdout=log, stderr=log
            )
        engine = Engine(folder)
        try:
            _wait_until_ready(engine, process, folder / "log")
            repository, tag = IMAGE.split(":")
            query = {"fromSrc": "-", "repo": IMAGE if kind == "podman" else repository, "tag": tag}
            engine.api.post("/images/create", params=query, content=_image(folder)).raise_for_status()
            yield engine
        finally:
            engine.api.close()
            process.kill()
            process.wait()


def _confined(command, groups):
    join = "".join(f"echo $$ > {group}/cgroup.procs; " for group in groups.values())
    # In version 2, only a group with no process of its own hands controllers down.
    step_aside = "".join(
        f"mkdir {group}/engine; echo $$ > {group}/engine/cgroup.procs; "
        for group in groups.values()
        if (group / "cgroup.controllers").exists()
    )
    cover = "".join(f"mount --bind {group} {mount}; " for mount, group in groups.items())
    cover += "for d in /run /var/lib /etc/docker /dev/shm; do [ ! -d $d ] || mount -t tmpfs none $d; done; "
    return [
        *("setpriv", "--pdeathsig", "KILL"),  # or a test run that is killed would leave an engine, as root
        *("sh", "-ec", f'{join} exec "$@"', "-", "unshare", "--cgroup"),
        *(
            "sh",
            "-ec",
            f'{step_aside} exec "$@"',
            "-",
            "unshare",
            "--mount",
            "--net",
            "--pid",
            "--mount-proc",
        ),
        *("--kill-child", "sh", "-ec", f"{cover} busybox ip link set lo up; {command}; exit"),
    ]


@contextlib.contextmanager
def _cgroups(name):
    groups = {}
    try:
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            mount = Path("/sys/fs/cgroup", controllers.removeprefix("name="))
            mount = mount / "unified" if not controllers and (mount / "unified").exists() else mount
            own = mount / path.lstrip("/")
            parent = own if controllers or own == mount else own.parent
            (parent / name).mkdir()
            groups[mount] = parent / name
            if controllers == "cpuset":
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (parent / name / setting).write_text((parent / setting).read_text())
        yield groups
    finally:
        deadline = time.monotonic() + 30
        while left := [folder for group in groups.values() for folder, _, _ in os.walk(group, topdown=False)]:
            assert time.monotonic() < deadline, f"control groups are still in use: {left}"
            for folder in left:
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()
            time.sleep(0.02)


def _wait_until_ready(engine, process, log):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if engine.api.get("/_ping").is_success:
                return
        time.sleep(0.05)
    pytest.fail(f"the engine did not start:\n{log.read_text()[-3000:]}", pytrace=False)


def _image(folder):
    """busybox, with bash, git and the C library for the agents."""
    busybox, bash, git = (shutil.which(name, path=_PATH) for name in ("busybox", "bash", "git"))
    libraries = {
        Path(path)
        for program in (bash, git)
        for path in re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
    }
    libc = next(path for path in libraries if path.name.startswith("libc."))
    libraries |= {
        libc.with_name(name) for name in ("libm.so.6", "librt.so.1", "libdl.so.2", "libpthread.so.0")
    }
    root = folder / "image"
    for target, source in {
        "/bin/busybox": busybox,
        "/bin/bash": bash,
        "/bin/git": git,
        **{p: p for p in libraries},
    }.items():
        (root / str(target)[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / str(target)[1:])
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    for name in ("tmp", "etc"):
        (root / name).mkdir()
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    with tarfile.open(folder / "image.tar", "w") as archive:
        archive.add(root, ".")
    return (folder / "image.tar").read_bytes()
