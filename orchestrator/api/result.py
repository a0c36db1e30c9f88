"""Defines a sweep as the Python API returns it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.ledger.reader import current_summary
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.report.final_summary import closing_lines, pointers
from orchestrator.report.formatting import printable
from orchestrator.report.notebook import result_html
from orchestrator.report.page.history import read_histories
from trials.records import Outcome

if TYPE_CHECKING:
    import pandas

_RESUME = "resume=True"
# Without these, a column with a missing value would hold floats or objects.
_COLUMN_TYPES = dict.fromkeys(("rank", "batch_size", "settled_batch_size"), "Int64") | dict.fromkeys(
    ("score", "mean_score", "device_seconds", "needed_gpu_share"), "float64"
)


@dataclass(frozen=True, kw_only=True)
class Best:
    """Describes the winner, or the leader of a sweep that has not ended."""

    trial_id: str
    params: dict[str, Any]  # by dotted key
    score: float  # on the validation data
    mean_score: float | None  # over the seeds, with search.finalists
    model_dir: Path
    test_metrics: dict[str, float | None]  # None where a value is not finite
    caveats: list[str]


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Describes one trial: its fields in the summary, and its curves as pairs of examples seen and value."""

    trial_id: str
    rank: int | None  # None if it cannot win
    score: float | None
    outcome: Outcome | None  # None while it runs
    params: dict[str, Any]
    reason: str | None
    batch_size: int | None
    settled_batch_size: int | None
    oom_count: int
    optimizer_steps: int
    examples_seen: int
    exactness: str | None
    was_split: bool
    was_rescued: bool
    restarts: int
    tier: int
    repeat_of: str | None
    reused_from: str | None  # NAME/STAMP/TRIAL, if an earlier sweep trained it
    mean_score: float | None
    device_seconds: float | None
    needed_gpu_share: float | None
    run_id: str | None
    scores: list[tuple[int, float]] = field(repr=False)  # of each evaluation
    losses: list[tuple[int, float]] = field(repr=False)  # in training


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """Describes a sweep as it was when it was read. `print` gives the closing lines of the command."""

    id: str
    status: Literal["running", "completed", "interrupted", "failed"]
    reason: str | None
    metric: str
    directory: Path
    best: Best | None  # None if no trial gave a model
    trials: list[Trial] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)  # as summary.json holds it
    _config: Path | str = field(repr=False, compare=False)  # These two are for the commands that it names.
    _overrides: Sequence[str] = field(repr=False, compare=False)

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns a row for each trial, with its fields and a column for each swept key.

        A swept key that has the name of a field, such as `rank`, gets the column `params.rank`.
        """
        import pandas

        names = [each.name for each in fields(Trial) if each.repr]
        keys = dict.fromkeys(key for trial in self.trials for key in trial.params)
        columns: dict[str, list[Any]] = {}
        for name in names:
            if name != "params":
                columns[name] = [getattr(trial, name) for trial in self.trials]
            for key in keys if name == "params" else ():
                values = [trial.params.get(key) for trial in self.trials]
                columns[f"params.{key}" if key in names else key] = values
        return pandas.DataFrame(columns).astype(_COLUMN_TYPES)

    def curves(self) -> "pandas.DataFrame":
        """Returns a row for each point of a curve: `trial_id`, `curve`, `examples_seen` and `value`.

        `curve` is `score` for the metric on the validation data, and `train_loss` for the training loss.
        """
        import pandas

        rows = [
            (trial.trial_id, name, *point)
            for trial in self.trials
            for name, curve in (("score", trial.scores), ("train_loss", trial.losses))
            for point in curve
        ]
        frame = pandas.DataFrame(rows, columns=["trial_id", "curve", "examples_seen", "value"])
        return frame.astype({"examples_seen": "int64", "value": "float64"})

    def __str__(self) -> str:
        lines = closing_lines(self.summary, self._config, self._overrides, _RESUME)
        return printable("\n".join(lines).lstrip("\n"))

    def _repr_html_(self) -> str:
        return result_html(self.summary, pointers(self.summary, self._config, self._overrides, _RESUME))


def read_sweep(folder: SweepFolder, config: Path | None, overrides: Sequence[str] = ()) -> Sweep:
    """Reads a sweep from its ledger. Without a `config`, its commands name the one in its folder."""
    summary, histories = current_summary(folder), read_histories(folder.ledger)
    best, trials = summary["best"], []
    for row in summary["trials"]:
        history = histories[row["trial_id"]]
        trials.append(Trial(**_fields_of(Trial, row), scores=history.scores, losses=history.losses))
    return Sweep(
        id=folder.id,
        status=summary["status"],
        reason=summary["reason"],
        metric=summary["metric"]["name"],
        directory=folder.path,
        best=best and Best(**_fields_of(Best, best | {"model_dir": Path(best["model_dir"])})),
        trials=trials,
        summary=summary,
        _config=config or (folder.config if folder.config.exists() else "CONFIG"),
        _overrides=overrides if config else (),
    )


def _fields_of(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    return {each.name: values[each.name] for each in fields(kind) if each.name in values}
