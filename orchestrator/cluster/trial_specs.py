"""Turns an attempt into what its workers need."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants, get_token

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.file_staging import FileStager
from orchestrator.cluster.resources import Tier
from orchestrator.config.dotted_keys import put
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.state import Trial
from orchestrator.preflight.inputs import Inputs, at_commit
from orchestrator.schedulers import make_scheduler
from trials.masking.known import Secrets
from trials.spec import Settings, TrialSpec


@dataclass(frozen=True)
class TrialSpecBuilder:
    loaded: LoadedConfig
    inputs: Inputs
    store: ArtifactStore
    stager: FileStager
    tiers: list[Tier]
    snapshot: str | None
    hub_commits: dict[str, str]  # It grows as trials load models.

    def spec(self, trial: Trial) -> TrialSpec:
        config, tier = self.loaded.config, self.tiers[trial.tier]
        splits = self.inputs.splits(trial.params)
        if splits is not None:
            splits = replace(splits, directory=self.stager.staged(splits.directory))
        memory = replace(
            self.loaded.memory(), limit_bytes=tier.limit_bytes, max_micro_batch=trial.max_micro_batch
        )
        scheduler = make_scheduler(config.scheduler)
        settings = self._settings(trial)
        return TrialSpec(
            task=config.task,
            settings=settings,
            splits=splits,
            metric=config.metric.name,
            goal=config.metric.goal,
            directory=str(self.store.trial(trial.id)),
            code_folder=str(self.loaded.path.parent),
            memory=memory,
            evaluate_every_epoch=scheduler.compares_trials,
            evaluate_at_epochs=tuple(point for point in scheduler.evaluation_epochs() if point % 1),
            pause_at_epoch=scheduler.pause_at(trial),
            is_mutated=trial.is_mutated,
            score=trial.score,
            tensorboard=config.tensorboard,
            cpus=tier.cpus,
            gpus=tier.gpus,
            workers=config.resources.workers,
            checkpoint_seconds=config.recovery.checkpoint_seconds,
            stall_seconds=config.recovery.stall_seconds or math.inf,
            storage=self.store.storage,
            snapshot=self.snapshot,
            hub_commits=dict(self.hub_commits),
            hub_token=None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token(),
            secrets=self._secrets_in(settings),
        )

    def _secrets_in(self, settings: Settings) -> Secrets:
        """Picks the secrets that a worker gets anyway. The head node's others stay there."""
        secrets, sent = self.loaded.secrets, repr([dict(settings), self.store.storage])
        return Secrets((text for text in secrets.texts if text in sent), secrets.public)

    def _settings(self, trial: Trial) -> Settings:
        settings = self.loaded.settings(trial.params)
        tree, name = dict(at_commit(settings, self.inputs.commit_of(settings))), settings.get("model.name")
        if (
            name
            and Path(name).is_dir()
            and Path(name).is_absolute()
            and name not in self.inputs.snapshot.manifest.inputs
        ):
            put(tree, "model.name", self.stager.local_model(name))
        return Settings(tree)
