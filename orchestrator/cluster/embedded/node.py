"""Controls the process that runs embedded Ray. It starts without waiting, and imports no library."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import psutil

from orchestrator.cluster.embedded import private_node

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # That process runs no tasks, so its folder need not be uploaded.
    "RAY_worker_niceness": "0",  # A trial waits for its actor, which must not wait for the other trials.
    "PL_DISABLE_FORK": "1",  # Tune gives its actors this.
}


def cluster_address(given: str | None) -> str | None:
    """Returns the cluster that a command attaches to, or None if it starts Ray itself."""
    address = given or os.environ.get("RAY_ADDRESS") or private_node.cluster_on_this_node()
    return None if address == "local" else address


class EmbeddedNode:
    def __init__(
        self, first_workers: int = 1, gives_way: bool = False, environment: Mapping[str, str] | None = None
    ) -> None:
        """With `gives_way`, nothing starts if `ray start` runs a cluster here. Workers get `environment`."""
        # Ray would keep a token in the home folder, which a scheduled job may not have.
        self._token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self._address: str | None = None
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", private_node.__file__, str(first_workers), str(gives_way)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=inherited | _ENVIRONMENT | {"RAY_AUTH_TOKEN": self._token} | dict(environment or {}),
            start_new_session=True,  # Ctrl-C is for the driver.
            text=True,
        )

    def address(self) -> str | None:
        """Waits for the node, and lets this process connect to it. Returns None if it has given way."""
        assert self._process.stdout is not None
        self._address = self._address or self._process.stdout.readline().strip() or None
        if self._address is not None:
            os.environ["RAY_AUTH_TOKEN"] = self._token
            private_node.keep_to_loopback()
        elif status := self._process.wait():
            self._errors.seek(0)
            output = self._errors.read().strip()
            print(output, file=sys.stderr)
            cause = output.rpartition("\n")[2][:300] or f"its process ended with status {status}"
            raise OSError(f"Ray cannot start on this machine: {cause.rstrip('.')}")
        return self._address

    def close(self) -> None:
        """Kills every process of the node. It holds nothing that lasts, and Ray's own shutdown is slow."""
        if self._process.poll() is None:
            members = []
            with contextlib.suppress(psutil.Error):
                members = psutil.Process(self._process.pid).children(recursive=True)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            for member in members:  # A worker has a process group of its own.
                with contextlib.suppress(psutil.Error):
                    member.kill()
        with self._process, self._errors:
            pass
