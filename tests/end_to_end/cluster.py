"""Runs a three-node Ray cluster with logical GPUs and token authentication, and an S3 server."""

import contextlib
import secrets
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from tests.end_to_end.support import LEAN_RAY, free_port, is_listening, kill_tree, wait_for

RAY = str(Path(sys.executable).with_name("ray"))
WORKERS = {
    "small": ["--num-cpus=2", "--num-gpus=1", '--resources={"accelerator_type:T4": 1}'],
    "large": ["--num-cpus=2", "--num-gpus=1", '--resources={"accelerator_type:A100": 1}'],
}
# A lost node is noticed in seconds.
QUICK = LEAN_RAY | {"RAY_health_check_initial_delay_ms": "1000", "RAY_health_check_period_ms": "500"}
# Ray retitles an actor's process.
TUNE_ACTOR_TITLES = ("ray::TrialTrainable",)
ACTOR_TITLES = (*TUNE_ACTOR_TITLES, "ray::Rank")
# An actor's fork server, and each trial that it forks, has this module on its command line.
PRELOADED_MODULE = "trials.worker.preload"
FREE_PORTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]


class Cluster:
    """The head runs no trials. The other nodes cannot see the folder `hidden`, and have their own TMPDIR."""

    def __init__(self, folder, hidden, environment):
        self.port, self.dashboard_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.environment = (
            environment | QUICK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        )
        self.nodes = {}
        self._folder, self._hidden = folder, hidden

    def start(self):
        head = ["--head", f"--port={self.port}", f"--dashboard-port={self.dashboard_port}", "--num-cpus=0"]
        self._start("head", [*head, "--disable-usage-stats", f"--ray-client-server-port={free_port()}"])
        for name in WORKERS:
            self.add(name)
        self.wait_until_up(name)
        return self

    def add(self, name):
        for other in self.nodes:  # Nodes that start together on one host choose the same socket.
            self.wait_until_up(other)
        own = self._folder / f"tmp-{name}"
        own.mkdir(exist_ok=True)
        hiding = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount -t tmpfs none "$0" && exec "$@"',
            str(self._hidden),
        ]
        # A device that does not exist keeps the GPU logical, on a machine with real ones too.
        environment = {"TMPDIR": str(own), "CUDA_VISIBLE_DEVICES": "99", "TRIALS_LOGICAL_GPUS": "1"}
        environment["PATH"] = f"{self.programs(name)}:{self.environment['PATH']}"
        self._start(name, [f"--address={self.address}", *WORKERS[name]], hiding, **environment)

    def programs(self, name):
        """Returns a folder that is first on a node's PATH, if a test makes it."""
        return self._folder / f"bin-{name}"

    def wait_until_up(self, name):
        log, process = self._folder / f"{name}.log", self.nodes[name]
        wait_for(lambda: "--block" in log.read_text() or process.poll() is not None, f"the node {name}")
        assert process.poll() is None, log.read_text()

    def lose(self, name):
        kill_tree(self.nodes.pop(name))

    def trial_processes(self):
        """Returns the command lines of the trials' actors, fork servers and processes."""
        found = []
        for node in self.nodes.values():
            for process in psutil.Process(node.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    line = " ".join(process.cmdline())
                    if PRELOADED_MODULE in line or line.startswith(ACTOR_TITLES):
                        found.append(line)
        return found

    def close(self):
        for name in list(self.nodes):
            self.lose(name)

    def _start(self, name, options, prefix=(), **environment):
        command = [*prefix, RAY, "start", "--block", "--node-ip-address=127.0.0.1", *FREE_PORTS, *options]
        with (self._folder / f"{name}.log").open("w") as log:
            self.nodes[name] = subprocess.Popen(
                # Each node's log monitor would poll the logs of all nodes, and nothing reads its output.
                [*command, "--object-store-memory=100000000", "--include-log-monitor=false"],
                cwd=self._folder,
                env=self.environment | {"NODE_NAME": name, "PYTHONUNBUFFERED": "1"} | environment,
                stdout=log,
                stderr=log,
            )


S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextlib.contextmanager
def bucket():
    """Yields the URI of an empty bucket, and a function that lists its keys."""
    import boto3
    from moto.server import ThreadedMotoServer

    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    try:
        wait_for(lambda: is_listening(port), "the S3 server")
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        client = boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys)
        name = f"sweeps-{uuid.uuid4().hex}"  # All servers of a process share their buckets.
        client.create_bucket(Bucket=name)
        options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1&allow_delayed_open=true"

        def stored():
            return [
                each["Key"]
                for each in client.list_objects_v2(Bucket=name).get("Contents", [])
                if each["Size"]
            ]

        yield f"s3://{name}/team?{options}", stored
    finally:
        server.stop()
