"""Trains an encoder-decoder, and generates each row's text in evaluation."""

import zlib
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from trials.batching.memory.oom_guard import OomGuard
from trials.inference.generation import generate, ooms_survived
from trials.tasks.metrics.base import REFERENCE
from trials.tasks.metrics.losses import IGNORED_LABEL
from trials.tasks.trainers.token_loss import TokenLossTrainer, as_tensor


class GeneratingTrainer(TokenLossTrainer):
    model: Any
    _oom_guard: OomGuard | None = None  # AutoBatchMixin sets it, and it counts the trial's OOM errors.

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        loss, _, _ = super().prediction_step(model, inputs, True, ignore_keys)
        if prediction_loss_only:
            return loss, None, None
        ids, mask = (inputs[name].to(self.args.device) for name in ("input_ids", "attention_mask"))
        if self.model.generation_config.do_sample:
            sampled = [self._sample(row[kept.bool()]) for row, kept in zip(ids, mask, strict=True)]
            generated = pad_sequence(sampled, batch_first=True, padding_value=IGNORED_LABEL)
        else:
            generated = self._generate(ids, mask)
        return loss, generated, as_tensor(inputs[REFERENCE])

    def _generate(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        options: dict[str, Any] = {"num_return_sequences": 1, "return_dict_in_generate": False}
        before = ooms_survived(self.model)
        try:
            return generate(self.model, input_ids=ids, attention_mask=mask, **options)
        finally:
            if self._oom_guard is not None:
                self._oom_guard.oom_count += ooms_survived(self.model) - before

    def _sample(self, ids: torch.Tensor) -> torch.Tensor:
        """Seeds by the row, so that what it samples depends on neither the micro-batch nor the training."""
        device = self.args.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(zlib.crc32(repr(ids.tolist()).encode(), self.args.seed))
            return self._generate(ids[None], torch.ones_like(ids)[None])[0]
