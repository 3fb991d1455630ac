"""A private PostgreSQL server on loopback, from Debian's binaries.

with run_postgres() as postgres:
    url = postgres.url  # or postgres.new_database(), for an empty one each time
"""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import find, free_port
from tests.support.server import until

PASSWORD = "password-of-the-test-database"


@contextmanager
def run_postgres(*, fsync=True):
    """Without `fsync` it is faster, and still recovers from its own crash."""
    folder = Path(tempfile.mkdtemp(prefix="sandlot-postgres-"))
    try:
        postgres = Postgres(folder, fsync)
        try:
            postgres.start()
            yield postgres
        finally:
            postgres.stop(signal.SIGQUIT)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Postgres:
    def __init__(self, folder, fsync):
        self._fsync = fsync
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._programs = find("initdb", "install the package postgresql", debian).resolve().parent
        self.folder, self._process, self._numbers = folder, None, itertools.count()
        self.port = free_port()
        self.url = self._url("postgres")
        self.options = {"cwd": folder, "env": {"LC_ALL": "C"}}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            user = pwd.getpwnam("nobody")
            for path in (folder, folder / "password"):
                os.chown(path, user.pw_uid, user.pw_gid)
            self.options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        settings = "--username=sandlot --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-sync"
        self._run("initdb", *settings.split(), "data").check_returncode()

    def start(self):
        flags = f"-D data -h 127.0.0.1 -p {self.port} --fsync={self._fsync} --unix_socket_directories="
        command = [self._programs / "postgres", *flags.split()]
        with (log := self.folder / "log").open("a") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, **self.options)
        until(
            lambda: self._process.poll() is not None or not self._run("pg_isready", "-d", self.url).returncode
        )
        assert self._process.poll() is None, log.read_text()

    def stop(self, number=signal.SIGINT):
        """SIGINT is a clean stop. SIGQUIT is a crash, from which the next start recovers."""
        if self._process:
            self._process.send_signal(number)
            self._process.wait(60)

    def restart(self, number=signal.SIGINT):
        self.stop(number)
        self.start()

    def enable_tls(self):
        """Returns its certificate, which signs itself."""
        request = (
            "req -x509 -newkey rsa:2048 -nodes -keyout data/server.key -out data/server.crt -subj /CN=db"
        )
        command = [find("openssl", "install the package openssl"), *request.split()]
        subprocess.run([*command, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, **self.options)
        self.sql("ALTER SYSTEM SET ssl = on")
        self.restart()
        return self.folder / "data/server.crt"

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self._url(name)

    def sql(self, statement, url=None):
        done = self._run("psql", "-XAt", "-v", "ON_ERROR_STOP=1", url or self.url, stdin=statement)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _url(self, database):
        return f"postgresql://sandlot:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments, stdin=""):
        command = [self._programs / program, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, **self.options)
