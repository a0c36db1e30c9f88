"""Describes what decides a trial's result beside its settings, and says how two such descriptions differ."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import trials
from orchestrator.config.fingerprint import digest
from orchestrator.config.loader import LoadedConfig
from orchestrator.config.schema.search_space import Params
from orchestrator.preflight.inputs import SCRIPTS_DATA, Inputs
from orchestrator.schedulers import make_scheduler
from trials.records import Evaluated
from trials.snapshot import hash_file

# These train or score. A new Ray or MLflow changes no result.
LIBRARIES = (
    "torch transformers accelerate datasets tokenizers peft trl bitsandbytes sentence-transformers "
    "pytorch-optimizer numpy scikit-learn sacrebleu"
)
_OWN_CODE, _EVERY_EPOCH = "orchestrator's training code", "compares trials"
_OTHER_EVALUATIONS = "today's scheduler evaluates trials at other points, and a score is the best of those"


class Conditions:
    def __init__(self, loaded: LoadedConfig, inputs: Inputs) -> None:
        config, scheduler = loaded.config, make_scheduler(loaded.config.scheduler)
        self._inputs = inputs
        self._readable = {
            "task": config.task,
            "metric.name": config.metric.name,
            "metric.goal": config.metric.goal,
            "resources.workers": str(config.resources.workers),
            **_library_versions(),
        }
        self._others = {_OWN_CODE: _own_code(), _EVERY_EPOCH: str(scheduler.compares_trials)}
        self._added_epochs = scheduler.evaluation_epochs()

    def of(self, params: Params) -> dict[str, str]:
        return self._readable | self._others | self._inputs.fingerprints_of(params)

    def still_has(self, evaluated: Evaluated) -> bool:
        """Says whether a trial would have this evaluation today. An earlier scheduler may have added it."""
        point, size = evaluated.compare_at, evaluated.epoch_size
        if evaluated.is_last or not (point and size and point % size):
            return True
        return any(math.ceil(epochs * size) == point for epochs in self._added_epochs)

    def difference(self, before: Mapping[str, str], params: Params, evaluates_each_epoch: bool) -> str | None:
        """`evaluates_each_epoch` says that the trial does so under any scheduler."""
        now = self.of(params)
        ignored = ({SCRIPTS_DATA} - now.keys()) | ({_EVERY_EPOCH} if evaluates_each_epoch else set())
        for name in now | dict(before):
            if name in ignored or before.get(name) == now.get(name):
                continue
            if name in self._readable:
                return f"{name} was {before.get(name)}, and is now {now[name]}"
            if name == _EVERY_EPOCH:
                return _OTHER_EVALUATIONS
            return (
                f"the {name.removesuffix(' files')} {'has changed' if name in before else 'is not on record'}"
            )
        return None


@cache
def _library_versions() -> dict[str, str]:
    versions = dict.fromkeys(LIBRARIES.split(), "not installed")
    for name in versions:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


@cache
def _own_code() -> str:
    """Hashes the workers' package, as a checkout changes without a new version."""
    root = Path(trials.__file__).parent
    return digest({path.relative_to(root).as_posix(): hash_file(path) for path in root.rglob("*.py")})
