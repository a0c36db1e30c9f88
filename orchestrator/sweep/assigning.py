"""Turns an attempt into what its workers need."""

from dataclasses import replace
from pathlib import Path

from orchestrator.config.loading import LoadedConfig
from orchestrator.config.trees import flatten, put
from orchestrator.sweep.conductor import Attempt
from orchestrator.sweep.inputs import Inputs
from orchestrator.sweep.resources import Tier
from orchestrator.sweep.shipping import Shipper
from orchestrator.sweep.state import Trial
from orchestrator.sweep.stores import Store
from trials.spec import Assignment, Settings, TrialSpec
from trials.tasks import is_own_trainer


class Assigner:
    def __init__(
        self, loaded: LoadedConfig, inputs: Inputs, store: Store, shipper: Shipper, tiers: list[Tier]
    ):
        self._loaded = loaded
        self._inputs = inputs
        self._store = store
        self._shipper = shipper
        self._tiers = tiers

    def assign(self, attempt: Attempt) -> tuple[Assignment, list[dict[str, float]]]:
        """The assignment, and each worker's resources."""
        spec = self.spec(attempt.trial)
        return Assignment(attempt.job, spec), [self._tiers[attempt.trial.tier].bundle] * spec.workers

    def spec(self, trial: Trial) -> TrialSpec:
        config, tier = self._loaded.config, self._tiers[trial.tier]
        splits = self._inputs.splits(trial.params)
        if splits is not None:
            self._shipper.send(splits.directory)
        memory = replace(
            self._loaded.memory(), limit_bytes=tier.limit_bytes, max_micro_batch=trial.max_micro_batch
        )
        return TrialSpec(
            task=config.task,
            settings=self._settings(trial),
            splits=splits,
            metric=config.metric.name,
            goal=config.metric.goal,
            directory=str(self._store.trial(trial.id)),
            code_folder=self._shipper.code_folder(),
            memory=memory,
            evaluate_every_epoch=config.scheduler.type != "none",
            tensorboard=config.tensorboard,
            cpus=tier.cpus,
            gpus=tier.gpus,
            workers=config.resources.workers,
            checkpoint_seconds=config.recovery.checkpoint_seconds,
            storage=self._store.storage,
        )

    def _settings(self, trial: Trial) -> Settings:
        tree = dict(self._loaded.settings(trial.params))
        prefixes = (
            ("model.name", "data.files.") if is_own_trainer(self._loaded.config.task) else ("model.name",)
        )
        for key, value in flatten(tree).items():
            if key.startswith(prefixes) and isinstance(value, str) and Path(value).is_absolute():
                put(tree, key, self._shipper.local_file(value))
        return Settings(tree)
