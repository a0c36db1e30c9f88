"""The sweeps that `retrain` has made: which one is unfinished, and which may lose their weights."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.config.loading import LoadedConfig
from orchestrator.config.trees import flatten, is_within
from orchestrator.sweep import resuming
from orchestrator.sweep.folder import SweepFolder
from orchestrator.sweep.inputs import digest
from orchestrator.sweep.ledger import read_state
from orchestrator.sweep.stores import Store
from trials.errors import InputError

FORMAT = 1
FILE = "retrain.json"
# These say where things are or how long they are kept. The content of files is in the fingerprints.
_PLACES = ("data.files", "ray", "output_dir", "storage", "mlflow", "keep_models", "retrain.keep_sweeps")


@dataclass(frozen=True)
class Night:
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
    """Keys that are not set are left out, so that a release with a new optional key is no change."""
    free = (*_PLACES, "model.name")
    kept = {
        key: value
        for key, value in flatten(config).items()
        if value is not None and not any(is_within(key, each) for each in free)
    }
    return digest([kept, inputs])


def unfinished_night(loaded: LoadedConfig, subject: str, inputs: dict[str, str]) -> Night | None:
    """The latest, if it reached no decision and can go on with today's inputs."""
    night, content = next(_newest_first(loaded, subject), (None, {}))
    if night is None or content["decision"] is not None:
        return None
    return None if resuming.differences(read_state(night.folder.ledger), loaded.resolved(), inputs) else night


def clear_old_sweeps(loaded: LoadedConfig, subject: str, warn: Callable[[str], None]) -> None:
    """Registered models are copies in MLflow's own store, so none of them is touched."""
    for night, content in list(_newest_first(loaded, subject))[loaded.config.retrain.keep_sweeps :]:
        if content["is_cleared"] or night.folder.is_in_use():
            continue
        try:
            trial_ids = list(read_state(night.folder.ledger).trials)
            Store(loaded, night.folder, warn).discard_weights(trial_ids)
            for trial_id in trial_ids:
                shutil.rmtree(night.folder.model(trial_id), ignore_errors=True)
            night.write(content["decision"] or "abandoned", is_cleared=True)
        except (OSError, InputError) as error:
            warn(f"cannot clear the weights of {night.folder.path}: {error}")


def _newest_first(loaded: LoadedConfig, subject: str) -> Iterator[tuple[Night, dict[str, Any]]]:
    for folder in SweepFolder.newest_first(loaded.config.output_dir, loaded.config.name):
        night = Night(folder, subject)
        if (content := night.read()) is not None:
            yield night, content
