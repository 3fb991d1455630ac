"""A small program that starts processes for the server, and sees to it that none is left behind.

For each request it forks a keeper, which starts the command and adopts whatever that orphans. When the
keeper's socket closes, because the server says so or has died, it kills them all. A keeper signals only its
own unreaped children, whose ids cannot have been reused. Forking here is cheap and safe, unlike in the
server with its threads. It runs with no site packages.

    request:  one byte with descriptors (control, stdin, stdout, stderr, namespaces..., ruleset), then a Spec
    replies:  lines on control: "started KEEPER_PID" or "failed ERRNO STEP", then "exit CODE", then "clean"
    commands: one byte for each signal to send
"""

import ctypes
import fcntl
import marshal
import os
import select
import signal
import socket
import struct
import sys
import termios
import time
import warnings  # noqa: F401 - os.execvpe imports it, by when Python's own files may be out of reach

START, MAKE_SOCKET = b"p", b"s"
FIRST_FILE_FD = 3
LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 22, 36, 38
SECCOMP_MODE_FILTER, CAPABILITY_VERSION, LANDLOCK_RESTRICT_SELF = 2, 0x20080522, 446
KILL_SECONDS = 10  # a process that has changed its user, or is stuck in the kernel, cannot be killed
IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # so that an agent's `pkill python` does no harm

libc = ctypes.CDLL(None, use_errno=True)


class Spec:
    def __init__(self, control: socket.socket) -> None:
        size = int.from_bytes(control.recv(4, socket.MSG_WAITALL))
        fields = marshal.loads(control.recv(size, socket.MSG_WAITALL))
        self.argv: list[str] = fields["argv"]
        self.env: dict[str, str] = fields["env"]
        self.cwd: str = fields["cwd"]
        self.take_terminal: bool = fields["take_terminal"]
        self.cgroups: list[str] = fields["cgroups"]
        self.files: list[bytes] = fields["files"]  # readable from FIRST_FILE_FD on; `ps` does not show them
        self.confined: bool = fields["confined"]  # by a Landlock ruleset, and then by the next two
        self.capabilities: int = fields["capabilities"]
        self.seccomp: bytes = fields["seccomp"]
        self.wrappers: int = fields["wrappers"]  # how many processes stand between ours and the command


def read_proc(path: str) -> bytes:
    with open(f"/proc/{path}", "rb") as file:  # noqa: PTH123 - pathlib is slow to import
        return file.read()


def parent_of(pid: int) -> int | None:
    try:
        return int(read_proc(f"{pid}/stat").rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def children_of(pid: int) -> list[int]:
    try:
        return [int(child) for child in read_proc(f"{pid}/task/{pid}/children").split()]
    except OSError:  # not every kernel has that file
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208
        return [child for child in pids if parent_of(child) == pid]


def enter(namespaces: list[int]) -> None:
    for namespace in namespaces:
        if libc.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "setns")


def confine(spec: Spec, ruleset: int) -> None:
    """With no new privileges, not even root gets back from `exec` the capabilities that it drops here."""
    kept = struct.pack("=6I", spec.capabilities, spec.capabilities, 0, 0, 0, 0)
    steps = ctypes.create_string_buffer(spec.seccomp)
    program = struct.pack("HP", len(spec.seccomp) // 8, ctypes.addressof(steps))
    if (
        libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        or libc.capset(struct.pack("=Ii", CAPABILITY_VERSION, 0), kept)
        or libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0)
        or libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0)
    ):
        raise OSError(ctypes.get_errno(), "confine")


def become(spec: Spec, stdio: list[int], namespaces: list[int], report: int) -> None:
    step = "setup"
    try:
        os.setsid()
        for target, descriptor in enumerate(stdio):
            os.dup2(descriptor, target)
        if spec.take_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for cgroup in spec.cgroups:
            os.write(os.open(f"{cgroup}/cgroup.procs", os.O_WRONLY), b"0")
        if spec.confined:
            confine(spec, namespaces.pop())
        enter(namespaces)
        for target, content in enumerate(spec.files, FIRST_FILE_FD):
            file = os.memfd_create("file")
            os.pwrite(file, content, 0)
            os.dup2(file, target)
            os.set_inheritable(target, True)
        if LINUX:
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        for number in (*IGNORED, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        step = "cwd"
        os.chdir(spec.cwd)
        step = "exec"
        os.execvpe(spec.argv[0], spec.argv, spec.env)
    except OSError as error:
        os.write(report, f"failed {error.errno} {step}".encode())
    finally:
        os._exit(127)


class Keeper:
    def __init__(self, control: socket.socket, stdio: list[int], namespaces: list[int]) -> None:
        self.control = control
        self.spec = Spec(control)
        if LINUX:
            libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        failure, report = os.pipe()
        self.pid: int | None = os.fork()
        if self.pid == 0:
            become(self.spec, stdio, namespaces, report)
        for descriptor in (report, *stdio, *namespaces):
            os.close(descriptor)
        self.say(os.read(failure, 100).decode() or f"started {os.getpid()}")

    def say(self, line: str) -> None:
        try:
            self.control.sendall(f"{line}\n".encode())
        except OSError:
            return

    def reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.pid = None
                    self.say(f"exit {os.waitstatus_to_exitcode(ended[1])}")
        except ChildProcessError:
            return False
        return True

    def watch(self) -> None:
        while self.reap():
            ready = select.select([self.control.fileno(), self.woken], [], [])[0]
            if self.woken in ready:
                os.read(self.woken, 4096)
            if self.control.fileno() in ready:
                if not (command := self.control.recv(1)):
                    return
                try:
                    self.forward(command[0])
                except OSError:  # it has just ended
                    continue

    def forward(self, number: int) -> None:
        if not self.spec.wrappers:
            if self.pid:
                os.kill(self.pid, number)
            return
        while self.reap() and self.pid:  # the wrappers may not have started the command yet
            line = [self.pid]
            while len(line) <= self.spec.wrappers and (children := children_of(line[-1])):
                line.append(children[0])
            if len(line) > self.spec.wrappers:
                handle = os.pidfd_open(line[-1])
                try:
                    if parent_of(line[-1]) == line[-2]:
                        signal.pidfd_send_signal(handle, number)
                finally:
                    os.close(handle)
                return
            if select.select([self.control], [], [], 0.005)[0] and not self.control.recv(1, socket.MSG_PEEK):
                return

    def kill_all(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        while self.reap():
            if time.monotonic() > deadline:
                return
            for child in children_of(os.getpid()) if LINUX else filter(None, [self.pid]):
                for target in (-child, child):  # the group that it leads, if any
                    try:
                        os.kill(target, signal.SIGKILL)
                    except OSError:
                        continue
            if select.select([self.woken], [], [], 0.02)[0]:
                os.read(self.woken, 4096)
        if LINUX:  # elsewhere, orphans are not handed to us
            self.say("clean")


def handle(request: bytes, descriptors: list[int]) -> None:
    control = socket.socket(fileno=descriptors[0])
    if request == MAKE_SOCKET:
        enter(descriptors[1:])
        made = socket.socket()
        socket.send_fds(control, [b"."], [made.fileno()])
        return
    keeper = Keeper(control, descriptors[1:4], descriptors[4:])
    try:
        keeper.watch()
    finally:
        keeper.kill_all()


def main() -> None:
    for number in (*IGNORED, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    server = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    while True:
        request, descriptors, _, _ = socket.recv_fds(server, 1, 8)
        if not request:
            return
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        try:
            if os.fork() == 0:
                try:
                    server.close()
                    handle(request, descriptors)
                finally:
                    os._exit(0)
        except OSError:  # out of processes: the server sees its control socket close
            continue
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


if __name__ == "__main__":
    main()
