"""Runs a PostgreSQL server on loopback, from Debian's build or the one on the PATH."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.end_to_end.support import free_port

PASSWORD = "s3cret-of-postgres"
NOBODY = 65534


class Postgres:
    def __init__(self):
        initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        assert initdb, "PostgreSQL is not installed: apt-get install postgresql"
        self._programs, self._port = Path(initdb).parent, free_port()
        self._folder = Path(tempfile.mkdtemp(prefix="postgres"))  # Another user cannot enter pytest's.
        self._prefix = _as_another_user(self._folder)
        (self._folder / "password").write_text(PASSWORD)
        options = ["--username=mlflow", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8"]
        self._run("initdb", *options, "--no-locale", "--no-sync")
        self.uri = f"postgresql+psycopg2://mlflow:{PASSWORD}@127.0.0.1:{self._port}/postgres"

    def start(self):
        options = f"-p {self._port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")
        return self

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=fast")

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [*self._prefix, self._programs / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


def _as_another_user(folder):
    """Returns the start of a command that does not run as root, which PostgreSQL refuses."""
    if os.geteuid() != 0:
        return []
    try:
        os.chown(folder, NOBODY, NOBODY)
    except OSError:  # This is root only in the user namespace of scripts/loopback.
        return ["unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"]
    return ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
