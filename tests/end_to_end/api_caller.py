"""Calls the Python API as a user's program does, with no guard around its work. It prints what it saw."""

import gc
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import orchestrator

mode, SIGNS = sys.argv[1], Path(sys.argv[2])
with (SIGNS / "runs").open("a") as runs:
    print(mode, file=runs)
sys.path.append(str(SIGNS.parent / "library"))

import library  # noqa: E402


@dataclass
class Holder:
    """Slows the second trial down, for as long as the test wants."""

    names: set

    def on_step(self, settings, step):
        if settings["twin"] == "b" and step > 12 and not (SIGNS / "go").exists():
            (SIGNS / "held").touch()
            time.sleep(1)


def make_build(holder):
    def build(settings):
        if settings["twin"] not in holder.names:
            return settings["never"]
        assert settings["model"] == {"code": "007", "text": "${HOME}", "sizes": [1, 2]}
        return library.parts(lambda step: holder.on_step(settings, step))

    return build


CONFIG = {
    "task": make_build(Holder({"a", "b", "c", "d"})),
    "model": {"code": "007", "text": "${HOME}", "sizes": (1, 2)},
    "training": {"batch_size": 8, "num_train_epochs": 8, "learning_rate": 1e-2},
    "parameters": {"never": [0, 1], "twin": ["a", "b"]},
    "search": {"max_trials": 2},
    "resources": {"max_concurrent": 1},
    "output_dir": Path("head/project/sweeps"),
    "notify": [sys.argv[3]],
}


def surroundings():
    handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    streams = [(sys.stdout, sys.stderr), [os.fstat(each).st_ino for each in range(3)]]
    return handlers, streams, dict(os.environ), Path.cwd(), list(sys.path), gc.get_threshold(), gc.isenabled()


def say(**seen):
    print(json.dumps(seen), flush=True)


if mode == "interrupted":
    import ray

    from orchestrator.cluster.embedded.node import EmbeddedNode

    node = EmbeddedNode()  # A plain `ray.init()` would also start a dashboard.
    ray.init(node.address(), log_to_driver=False)
    kept, before = ray.put("kept"), surroundings()
    try:
        orchestrator.run_sweep(CONFIG)
    except KeyboardInterrupt:
        is_same = surroundings() == before
        answer = ray.get(ray.remote(lambda text: text.upper()).remote(kept))
        ray.shutdown()
        node.close()
        say(is_same=is_same, answer=answer, reason=orchestrator.load_sweep(CONFIG).reason)
else:
    before = surroundings()
    with ThreadPoolExecutor() as pool:
        good = pool.submit(orchestrator.run_sweep, CONFIG, resume=True)
        bad = pool.submit(orchestrator.run_sweep, "missing.yaml")
    say(
        is_same=surroundings() == before,
        imported=sorted({"ray", "torch", "mlflow"} & set(sys.modules)),
        error=[type(bad.exception()) is orchestrator.ConfigError, str(bad.exception())],
        summary=good.result().summary,
        scores=[each.scores for each in good.result().trials],
    )
