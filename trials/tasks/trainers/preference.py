"""Trains on chosen and rejected replies with TRL's DPOTrainer, against cached log-probabilities."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from filelock import FileLock
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DataCollatorForPreference, DPOTrainer

from trials.batching.errors import BatchCollapsed
from trials.batching.memory.oom_guard import OomFailure, OomGuard
from trials.batching.transfers import host_copy, note_host_copy, to_device
from trials.tasks.metrics.chunked_head import ChunkedHead
from trials.tasks.metrics.losses import IGNORED_LABEL
from trials.tasks.trainers.next_token import EVALUATION_BATCH_SIZE, LanguageModelTrainer
from trials.tasks.trainers.private_trl import STOCK_DEFAULTS, TrlMixin

TOKEN_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")
REFERENCE_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")
HASHED_ROWS = 1000


class PreferenceTrainer(LanguageModelTrainer, TrlMixin, DPOTrainer):
    """Holds no reference model. The first trial that needs a split's log-probabilities stores them.

    Args:
        reference_key: All that the reference model's outputs depend on.
        load_reference: Loads that model, for rows that are new once training has begun.
    """

    # The winner's check compares this. DPO's own loss magnifies the rounding of a few pairs.
    checked_loss = "chosen_loss"
    is_dry_run = False  # The job sets it.
    # AutoBatchMixin sets these.
    _oom_guard: OomGuard
    _max_rows: int
    min_batch_size: int

    def __init__(self, reference_key: str, load_reference: Callable[[], Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self._reference_key, self._load_reference = reference_key, load_reference
        for name, module in self.model.named_modules():
            # With the base model's dropout, the untrained model would already differ from its reference.
            if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
                module.p = 0

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Uses the model as its own reference, since no step is taken and no checkpoint is loaded yet."""
        compute = partial(self._log_probs, self.model, self.chunked_head)
        self.train_dataset: Any = self._with_reference(self.train_dataset, compute)
        self.eval_dataset: Any = self._with_reference(self.eval_dataset, compute)
        return super().train(*args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if eval_dataset is None:
            self.eval_dataset = self._with_reference(self.eval_dataset, self._from_loaded_reference)
        else:
            eval_dataset = self._with_reference(eval_dataset, self._from_loaded_reference)
        return super(DPOTrainer, self).evaluate(eval_dataset, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Sends a micro-batch itself, because one that is collated anew would lose its copy on the host."""
        return super().training_step(model, to_device(inputs, self.args.device), *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        return self.trl_loss(model, inputs, num_items_in_batch, labels=_reply_labels(inputs))

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Predicts the replies' log-probabilities and lengths. Its labels are the reference's."""
        inputs = to_device(inputs, self.args.device)
        if prediction_loss_only:
            return self.compute_loss(model, inputs), None, None
        reference = torch.stack([inputs[name] for name in REFERENCE_COLUMNS], dim=1)
        return None, reply_scores(self.chunked_head, inputs, model), reference

    def _with_reference(self, rows: Any, compute: Callable[[Any], numpy.ndarray]) -> Any:
        if REFERENCE_COLUMNS[0] in rows.column_names:
            return rows
        # A dry run only measures a few steps, which any numbers serve for.
        found = numpy.zeros((len(rows), 2), numpy.float32) if self.is_dry_run else self._stored(rows, compute)
        for name, column in zip(REFERENCE_COLUMNS, found.T, strict=True):
            rows = rows.add_column(name, column)
        return rows

    def _stored(self, rows: Any, compute: Callable[[Any], numpy.ndarray]) -> numpy.ndarray:
        path = Path(rows.cache_files[0]["filename"]).with_name(f"reference-{self._digest(rows)}.npy")
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():  # It is renamed into place, so a killed trial leaves no torn file.
                numpy.save(temporary := path.with_suffix(".partial.npy"), compute(rows))
                temporary.replace(path)
        return numpy.load(path)

    def _digest(self, rows: Any) -> str:
        """Goes by the tokens, since the winner's check and the smoke test come by their rows another way."""
        digest = hashlib.sha256(self._reference_key.encode())
        for table in rows.with_format("arrow").iter(HASHED_ROWS):
            for column in (table[name].combine_chunks() for name in TOKEN_COLUMNS):
                digest.update(column.value_lengths().to_numpy().tobytes())
                digest.update(column.flatten().to_numpy().tobytes())
        return digest.hexdigest()[:16]

    def _from_loaded_reference(self, rows: Any) -> numpy.ndarray:
        self.model.to("cpu")  # The device need not hold both.
        try:
            # Kernels are chosen for the device at the next change of mode.
            reference = self._load_reference().train().to(self.args.device).eval()
            if self.model.dtype == torch.float32 and not getattr(reference, "is_quantized", False):
                reference.float()  # A model that is merged from a bf16 base is in float32.
            with self.accelerator.autocast():
                head = ChunkedHead(reference)
            with self._oom_guard.memory.limited():
                return self._log_probs(reference, head, rows)
        finally:
            reference = head = None  # type: ignore[assignment]
            self.model.to(self.args.device)

    @torch.no_grad()
    def _log_probs(self, model: Any, head: ChunkedHead, rows: Any) -> numpy.ndarray:
        """Runs batches of like lengths. Their parts keep the padding, since a few models read its width."""

        def run(indices: list[int], width: int) -> numpy.ndarray:
            collate = DataCollatorForPreference(self.processing_class.pad_token_id, pad_to_multiple_of=width)
            batch = to_device(collate([rows[index] for index in indices]), self.args.device)
            with self.accelerator.autocast():
                return reply_scores(head, batch)[:, :2].cpu().numpy()

        lengths = [len(row["prompt_ids"]) + max(len(row[name]) for name in TOKEN_COLUMNS[1:]) for row in rows]
        order, whole = sorted(range(len(rows)), key=lambda index: -lengths[index]), self.args.eval_batch_size
        found, size = numpy.empty((len(rows), 2), numpy.float32), min(whole, self._max_rows)
        was_training = model.training
        model.eval()
        for start in range(0, len(order), whole):
            left, width = order[start : start + whole], lengths[order[start]]
            while taken := left[:size]:
                outcome = self._oom_guard.run(partial(run, taken, width))
                if not isinstance(outcome, OomFailure):
                    found[taken], left = outcome, left[size:]
                elif len(taken) > 1:
                    size = len(taken) // 2
                else:
                    cause = f"for the reference model: {self._oom_guard.cause(nothing_fits=True)}"
                    raise BatchCollapsed(0, self.min_batch_size, width, cause)
        model.train(was_training)
        return found


def preference_keywords(tokenizer: Any, notices: list[str]) -> dict[str, Any]:
    """Returns a task's `trainer_keywords`, but for those of the reference."""
    own = {"precompute_ref_log_probs": True, "disable_dropout": False}  # PreferenceTrainer does both.
    return {
        "trainer_class": PreferenceTrainer,
        "arguments_class": DPOConfig,
        "args": STOCK_DEFAULTS | own | {"per_device_eval_batch_size": EVALUATION_BATCH_SIZE},
        "data_collator": DataCollatorForPreference(tokenizer.pad_token_id),
        "notices": notices,
    }


def reply_scores(head: ChunkedHead, batch: Any, model: Any = None) -> torch.Tensor:
    """Returns for each pair the chosen and the rejected reply's log-probabilities, then their lengths."""
    labels = _reply_labels(batch)
    scores = head({name: batch[name] for name in ("input_ids", "attention_mask")} | {"labels": labels}, model)
    return torch.stack([*scores.log_probs.sum(1).chunk(2), *scores.label_mask.sum(1).float().chunk(2)], dim=1)


def _reply_labels(batch: Any) -> torch.Tensor:
    """Makes them on the host too, where the head finds their positions without waiting for the device."""
    ids, mask = batch["input_ids"], batch["completion_mask"]
    labels = ids.masked_fill(mask == 0, IGNORED_LABEL)
    if (ids := host_copy(ids)).is_cpu and (mask := host_copy(mask)).is_cpu:
        note_host_copy(labels, ids.masked_fill(mask == 0, IGNORED_LABEL))
    return labels
