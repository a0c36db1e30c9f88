"""The sweeps that `retrain` has made: which one is unfinished, and which may lose their weights."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.fingerprint import digest, values_affecting
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.sweep import resume
from trials.errors import InputError
from trials.spec import Affects

FORMAT = 1
FILE = "retrain.json"


@dataclass(frozen=True)
class RetrainRun:
    folder: SweepFolder
    subject: str  # the registered model and its alias

    def read(self) -> dict[str, Any] | None:
        path = self.folder.path / FILE
        try:
            content = json.loads(path.read_bytes())
            is_newer, is_ours = content["format"] > FORMAT, content["model"] == self.subject
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and its sweep will be left alone") from None
        if is_newer:
            raise InputError(
                f"{path} has format {content['format']}, from a newer release. Upgrade to open it"
            )
        return content if is_ours else None

    def write(self, decision: str | None = None, is_cleared: bool = False) -> None:
        draft = self.folder.path / f"{FILE}.draft"
        content = {"format": FORMAT, "model": self.subject, "decision": decision, "is_cleared": is_cleared}
        draft.write_text(json.dumps(content) + "\n")
        draft.replace(self.folder.path / FILE)


def attempt_fingerprint(config: dict[str, Any], inputs: dict[str, str]) -> str:
    """Hashes all that could change what `retrain` decides."""
    values = values_affecting(Affects.RESULTS | Affects.RETRAINING, config, config["task"])
    return digest([{key: value for key, value in values.items() if value is not None}, inputs])


def unfinished_run(loaded: LoadedConfig, subject: str, inputs: dict[str, str]) -> RetrainRun | None:
    """The latest, if it reached no decision and can go on with today's inputs."""
    retrain_run, content = next(_newest_first(loaded, subject), (None, {}))
    if retrain_run is None or content["decision"] is not None:
        return None
    return (
        None
        if resume.differences(read_state(retrain_run.folder.ledger), loaded.resolved(), inputs)
        else retrain_run
    )


def clear_old_sweeps(loaded: LoadedConfig, subject: str, warn: Callable[[str], None]) -> None:
    """Registered models are copies in MLflow's own store, so none of them is touched."""
    for retrain_run, content in list(_newest_first(loaded, subject))[loaded.config.retrain.keep_sweeps :]:
        if content["is_cleared"] or retrain_run.folder.is_in_use():
            continue
        try:
            trial_ids = list(read_state(retrain_run.folder.ledger).trials)
            ArtifactStore(retrain_run.folder, loaded.config.storage, 0, warn).discard_weights(trial_ids)
            for trial_id in trial_ids:
                shutil.rmtree(retrain_run.folder.model(trial_id), ignore_errors=True)
            retrain_run.write(content["decision"] or "abandoned", is_cleared=True)
        except (OSError, InputError) as error:
            warn(f"cannot clear the weights of {retrain_run.folder.path}: {error}")


def _newest_first(loaded: LoadedConfig, subject: str) -> Iterator[tuple[RetrainRun, dict[str, Any]]]:
    for folder in SweepFolder.newest_first(loaded.config.output_dir, loaded.config.name):
        retrain_run = RetrainRun(folder, subject)
        if (content := retrain_run.read()) is not None:
            yield retrain_run, content
