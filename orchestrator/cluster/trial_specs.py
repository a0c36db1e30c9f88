"""Turns an attempt into what its workers need."""

from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.file_staging import FileStager
from orchestrator.cluster.resources import Tier
from orchestrator.config.dotted_keys import flatten, put
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.state import Trial
from orchestrator.preflight.inputs import Inputs
from orchestrator.schedulers import make_scheduler
from trials.spec import Settings, TrialSpec


@dataclass(frozen=True)
class TrialSpecBuilder:
    loaded: LoadedConfig
    inputs: Inputs
    store: ArtifactStore
    stager: FileStager
    tiers: list[Tier]
    code_folder: str

    def spec(self, trial: Trial) -> TrialSpec:
        config, tier = self.loaded.config, self.tiers[trial.tier]
        splits = self.inputs.splits(trial.params)
        if splits is not None:
            self.stager.send(splits.directory)
        memory = replace(
            self.loaded.memory(), limit_bytes=tier.limit_bytes, max_micro_batch=trial.max_micro_batch
        )
        scheduler = make_scheduler(config.scheduler)
        return TrialSpec(
            task=config.task,
            settings=self._settings(trial),
            splits=splits,
            metric=config.metric.name,
            goal=config.metric.goal,
            directory=str(self.store.trial(trial.id)),
            code_folder=self.code_folder,
            memory=memory,
            evaluate_every_epoch=scheduler.compares_trials,
            evaluate_at_epochs=tuple(point for point in scheduler.evaluation_epochs() if point % 1),
            pause_at_epoch=scheduler.pause_at(trial),
            is_mutated=trial.is_mutated,
            tensorboard=config.tensorboard,
            cpus=tier.cpus,
            gpus=tier.gpus,
            workers=config.resources.workers,
            checkpoint_seconds=config.recovery.checkpoint_seconds,
            storage=self.store.storage,
        )

    def _settings(self, trial: Trial) -> Settings:
        tree = dict(self.loaded.settings(trial.params))
        prefixes = ("model.name", "data.files.") if self.loaded.catalog.custom_trainer else ("model.name",)
        for key, value in flatten(tree).items():
            if key.startswith(prefixes) and isinstance(value, str) and Path(value).is_absolute():
                put(tree, key, self.stager.local_file(value))
        return Settings(tree)
