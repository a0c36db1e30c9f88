"""Learns to prefer one reply to another, by direct preference optimization (DPO)."""

import json
import sys
from collections.abc import Iterable
from typing import Any, ClassVar

from trials.errors import SettingError
from trials.spec import Affects, Role, Settings
from trials.tasks.base import Option, log_range
from trials.tasks.chat import ConversationTask
from trials.tasks.heads.base import Columns
from trials.tasks.metrics.base import Metric
from trials.tasks.metrics.preferences import PAIR_METRICS, pair_statistics
from trials.tasks.tokenization.truncation import PairLengths, pair_truncation_notices

_BETA = Option(
    "training.beta", 0.1, "How strongly DPO holds the model to its reference.", Affects.RESULTS, {"gt": 0}
)


class Preference(ConversationTask):
    roles = (Role("prompt", "prompt"), Role("chosen", "reply"), Role("rejected", "reply"))
    metrics: ClassVar[dict[str, Metric]] = PAIR_METRICS
    options = (*ConversationTask.options, _BETA)
    # DPO takes far lower rates than supervised training.
    usual_space: ClassVar[dict[str, Any]] = {
        "training.learning_rate": log_range(1e-7, 1e-3),
        _BETA.key: [0.03, 0.1, 0.3],
    }
    usual_lora_space = ConversationTask.usual_lora_space | {"training.learning_rate": log_range(1e-6, 3e-3)}
    rate_factor = 0.1
    is_scored_against_base = True

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        super().check_settings(settings)
        if settings.get("training.label_smoothing_factor"):
            raise SettingError("training.label_smoothing_factor", "DPO has no labels to smooth. Remove it")
        if settings.get(key := "training.train_sampling_strategy") in ("group_by_length", "batch_rebalance"):
            raise SettingError(key, "Trainer cannot tell the length of a pair. Remove it")

    @classmethod
    def check_objective(cls, metric: str, swept: Iterable[str]) -> None:
        if metric == "loss" and _BETA.key in swept:
            problem = f"the loss depends on {_BETA.key}, so it cannot rank trials that differ in it"
            raise SettingError("metric.name", f"{problem}. Use accuracy, the default")

    def encode(self, rows: Columns) -> Columns:
        encoded = self.encode_for_trials(rows, [])
        return {name: column for name, column in encoded.items() if name not in PairLengths._fields}

    def encode_for_trials(self, rows: Columns, labels: list[str]) -> Columns:
        names, max_length = [f"{role.name}_ids" for role in self.roles], self.settings["data.max_length"]
        encoded: Columns = {name: [] for name in (*names, *PairLengths._fields)}
        for cells in zip(*(rows[role.name] for role in self.roles), strict=True):
            prompt, chosen, rejected = map(json.loads, cells)
            ids = self.template.pair(prompt, chosen, rejected, sys.maxsize)
            if (whole := len(ids[0]) + max(map(len, ids[1:]))) > max_length:
                ids = self.template.pair(prompt, chosen, rejected, max_length)
            for column, value in zip(encoded.values(), (*ids, whole, int(ids[1] != ids[2])), strict=True):
                column.append(value)
        return encoded

    def review_splits(self, splits: dict[str, Any]) -> dict[str, Any]:
        lengths = {
            name: PairLengths(*(rows.data[column].to_numpy() for column in PairLengths._fields))
            for name, rows in splits.items()
        }
        self.notices += pair_truncation_notices(lengths, self.settings["data.max_length"])
        return {name: rows.remove_columns(list(PairLengths._fields)) for name, rows in splits.items()}

    def example(self, rows: Iterable[dict[str, Any]]) -> list[tuple[str, str]]:
        row = next(each for each in rows if each["chosen_ids"] != each["rejected_ids"])
        return [(role.name, self.tokenizer.decode(row[f"{role.name}_ids"])) for role in self.roles]

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.preference import preference_keywords

        keywords = preference_keywords(self.tokenizer, self.notices)
        return keywords | {"reference_key": self._reference_key(), "load_reference": self._load_reference}

    def compute_metrics(self, prediction: Any) -> dict[str, float]:
        rows = self.against_base(prediction.predictions, prediction.label_ids)
        return {name: metric.score(rows) for name, metric in self.metrics.items()}

    def example_losses(self, model: Any, batch: dict[str, Any]) -> Any:
        from trials.tasks.trainers.preference import reply_scores

        return reply_scores(self.chunked_head(model), batch).cpu().numpy()

    def against_base(self, own: Any, base: Any) -> Any:
        return pair_statistics(own, base, self.settings[_BETA.key])

    def _reference_key(self) -> str:
        """Leaves out the adapters, which begin as no change. They only decide how a bf16 base is held."""
        model = {name: value for name, value in self.settings["model"].items() if name != "generation"}
        bf16, *others = (bool(self.settings.get(f"training.{name}")) for name in ("bf16", "fp16", "tf32"))
        return json.dumps([model | {"lora": bf16 and bool(model["lora"])}, bf16, others], sort_keys=True)

    def _load_reference(self) -> Any:
        from trials.tasks.models.pretrained import load_base_model

        return load_base_model(type(self)(self.settings, self.tokenizer, []))
