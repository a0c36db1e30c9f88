"""Keeps track of the sweeps that `retrain` has made, and deletes the weights of old ones."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.fingerprint import digest, values_affecting
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.event_log import read_state
from orchestrator.ledger.moves import Move, Place
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import CODE, GIT_COMMIT
from trials.errors import InputError
from trials.spec import Affects
from trials.storage import write_atomically

FORMAT = 1
FILE = "retrain.json"


@dataclass(frozen=True)
class RetrainRun:
    folder: SweepFolder
    subject: str  # the registered model and its alias
    decision: str | None = None
    is_cleared: bool = False  # whether its weights are deleted
    data: str | None = None  # the fingerprint of what a custom Trainer was given before the sweep

    @classmethod
    def read(cls, folder: SweepFolder) -> "RetrainRun | None":
        """Returns None for a sweep that `retrain` did not make."""
        path = folder.path / FILE
        try:
            content = json.loads(path.read_bytes())
            if content["format"] <= FORMAT:
                outcome = content["decision"], content["is_cleared"]
                return cls(folder, content["model"], *outcome, data=content.get("data"))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and its sweep will be left alone") from None
        raise InputError(f"{path} has format {content['format']}, from a newer release. Upgrade to open it")

    def write(self) -> None:
        content = {"model": self.subject, "decision": self.decision, "is_cleared": self.is_cleared}
        content |= {"data": self.data} if self.data else {}
        write_atomically(self.folder.path / FILE, json.dumps({"format": FORMAT} | content) + "\n")


def attempt_fingerprint(config: dict[str, Any], inputs: dict[str, str], format: int = 1) -> str:
    """Hashes all that could change what `retrain` decides. `format` is that of the inputs' fingerprints."""
    values = values_affecting(Affects.RESULTS | Affects.RETRAINING, config, config["task"])
    left_out = (GIT_COMMIT, CODE) if format == 1 else (GIT_COMMIT,)
    hashed = [
        {key: value for key, value in values.items() if value is not None},
        {name: each for name, each in inputs.items() if name not in left_out},
    ]
    return digest(hashed if format == 1 else [*hashed, format])


def newest_runs(loaded: LoadedConfig, subject: str) -> Iterator[RetrainRun]:
    for folder in SweepFolder.begun_by(loaded):
        if (run := RetrainRun.read(folder)) and run.subject == subject:
            yield run


def in_paths_of_run(run: RetrainRun | None, loaded: LoadedConfig) -> dict[str, Any]:
    """Returns today's config as it would have been where the run was, for the fingerprint that it stored."""
    today = Place.today(loaded)
    return Move(today, _place(run.folder if run else None))(today.config)


def move_since(sweep_id: str | None, loaded: LoadedConfig) -> Move:
    """Returns what puts the values of a sweep, or of the version that it registered, in today's paths."""
    folders = SweepFolder.all_in(loaded.config.output_dir / loaded.config.name)
    return Move(_place(next((each for each in folders if each.id == sweep_id), None)), Place.today(loaded))


def _place(folder: SweepFolder | None) -> Place:
    with suppress(InputError, OSError):  # A ledger that cannot be read shows no move.
        if folder:
            return Place.of(read_state(folder.ledger))
    return Place({})


def clear_weights(runs: Iterable[RetrainRun], storage: str | None, warn: Callable[[str], None]) -> None:
    """Deletes the weights of these runs' sweeps. Registered models are copies in MLflow, and stay.

    So do the weights in a folder that the user has named.
    """
    for run in runs:
        if run.is_cleared or not run.folder.has_given_name() or run.folder.is_in_use():
            continue
        try:
            trial_ids = list(read_state(run.folder.ledger).trials)
            ArtifactStore(run.folder, storage, keep_models=0, warn=warn).discard_weights(trial_ids)
            for trial_id in trial_ids:
                shutil.rmtree(run.folder.model(trial_id), ignore_errors=True)
            replace(run, decision=run.decision or "abandoned", is_cleared=True).write()
        except (OSError, InputError) as error:
            warn(f"cannot clear the weights of {run.folder.path}: {error}")
