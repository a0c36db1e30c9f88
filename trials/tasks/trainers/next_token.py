"""Trains a model to predict the next token, without holding a batch's logits."""

import math
from itertools import islice
from typing import Any

import torch
from torch.nn import functional

from trials.errors import InputError
from trials.tasks.metrics.base import REFERENCE
from trials.tasks.metrics.chunked_head import ChunkedHead, TokenScores
from trials.tasks.metrics.losses import IGNORED_LABEL
from trials.tasks.trainers.task_trainer import TaskTrainer

# Rows may be long, and a CPU without a limit is killed, not refused.
EVALUATION_BATCH_SIZE = 8
PREFIX = 3  # The check reads this many tokens, and as many again that vary.
# Later tokens may move earlier logits by this share of what they move their own, through rounding alone.
ROUNDING, ROUNDING_IN_FLOAT32 = 0.05, 1e-4
_WHOLE_LOGITS = "the logits of whole micro-batches are held, which takes more memory, because this model's {}"


class LanguageModelTrainer(TaskTrainer):
    """Tries the model on a few tokens, since no config says how it attends. It evaluates by example.

    Args:
        notices: A list that gets what the user should know about the model.
    """

    model: Any
    processing_class: Any
    ignores_padded_outputs = True  # Its metrics read no output at a padded position, so evaluation may trim.

    def __init__(self, notices: list[str], **keywords: Any) -> None:
        super().__init__(**keywords)
        if self.args.bf16_full_eval or self.args.fp16_full_eval:
            self.model.to(self.args.device)  # Trainer has left that for later.
        tokenizer = self.processing_class
        special = tokenizer.all_special_ids
        words = (token for token in reversed(range(tokenizer.vocab_size)) if token not in special)
        ids = list(islice(words, 3 * PREFIX))
        one, other = ids[: 2 * PREFIX], ids[:PREFIX] + ids[2 * PREFIX :]
        self._few_tokens = one
        for padding in (0, 1):  # Attention often takes another path without it.
            self._check_causality(self._forward(one, padding).logits, self._forward(other, padding).logits)
        with self.accelerator.autocast():
            self.chunked_head = ChunkedHead(self.model)
        if not self.chunked_head.is_chunked:
            notices.append(_WHOLE_LOGITS.format("head cannot run apart from its body"))

    def token_scores(self, model: Any, inputs: Any, label_smoothing: float = 0) -> TokenScores:
        given = {name: value for name, value in inputs.items() if name != REFERENCE}
        return self.chunked_head(given, model, label_smoothing)

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        """Predicts what `token_statistics` reads. The metrics give the loss, which is of the whole set."""
        tensors = {name: each.to(self.args.device) for name, each in inputs.items() if name != REFERENCE}
        scores = self.token_scores(model, tensors)
        if prediction_loss_only:
            return mean_loss(scores), None, None
        return None, scores.by_example(), scores.label_mask.sum(1)

    def _check_causality(self, one: torch.Tensor, other: torch.Tensor) -> None:
        moved = (one.float() - other.float())[0, : 2 * PREFIX].abs()
        is_float32 = one.dtype == torch.float32 and one.is_cpu and self.accelerator.mixed_precision == "no"
        if moved[:PREFIX].max() > moved.max() * (ROUNDING_IN_FLOAT32 if is_float32 else ROUNDING):
            raise InputError(
                f"model.name: this {self.model.config.model_type} model attends to later tokens, so it would "
                "see those that it must predict. Choose a decoder, or make it causal under model.config"
            )

    @torch.no_grad()
    def _forward(self, ids: list[int], padding: int = 0, **others: list[int]) -> Any:
        device, pad, was_training = self.args.device, self.processing_class.pad_token_id, self.model.training
        row = {"input_ids": ids + [pad] * padding, "attention_mask": [1] * len(ids) + [0] * padding} | others
        inputs = {name: torch.tensor([values], device=device) for name, values in row.items()}
        # Reformer hashes at random, even in evaluation.
        same_draws = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        with same_draws, self.accelerator.autocast():
            outputs = self.model.eval()(**inputs, return_dict=True)
        self.model.train(was_training)
        return outputs


class NextTokenTrainer(LanguageModelTrainer):
    """Gives the model's own loss: in chunks, unless that has other terms than a router's."""

    def __init__(self, notices: list[str], **keywords: Any) -> None:
        super().__init__(notices, **keywords)
        self._router_weight = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", 0)
        self._has_other_terms = self._finds_other_terms()
        self._shifts_labels = not self._has_other_terms or self._ignores_first_label(self._few_tokens)
        if self._has_other_terms:
            notices.append(_WHOLE_LOGITS.format("loss has terms of its own"))

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        smoothing = self.args.label_smoothing_factor
        if self._has_other_terms and not smoothing:
            return self._own_loss(model, inputs, num_items_in_batch)
        scores = self.token_scores(model, inputs, smoothing)
        loss = mean_loss(scores, num_items_in_batch)
        # Trainer's label smoothing takes the place of the model's whole loss.
        return loss if smoothing else self._with_router_loss(loss, scores.aux_loss)

    def _own_loss(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        labels = inputs["labels"]
        if not self._shifts_labels:
            inputs = inputs | {"labels": functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)}
        loss: Any = super().compute_loss(model, inputs, False, num_items_in_batch)
        return torch.where((labels != IGNORED_LABEL).any(), loss, 0.0)  # A mean over no labels is NaN.

    def _with_router_loss(self, loss: torch.Tensor, aux_loss: Any) -> torch.Tensor:
        return loss if aux_loss is None else loss + self._router_weight * aux_loss

    def _finds_other_terms(self) -> bool:
        """Says whether the model's loss is neither the plain one nor the same without shifting the labels."""
        outputs = self._forward(self._few_tokens, labels=self._few_tokens)
        logits, labels = outputs.logits[0].float(), torch.tensor(self._few_tokens, device=self.args.device)
        plain = functional.cross_entropy(logits[:-1], labels[1:]), functional.cross_entropy(logits, labels)
        tolerance = max(1e-5, 2 * torch.finfo(outputs.loss.dtype).eps)
        expected = (self._with_router_loss(each, outputs.get("aux_loss")) for each in plain)
        return not any(math.isclose(each, outputs.loss, rel_tol=tolerance) for each in expected)

    def _ignores_first_label(self, ids: list[int]) -> bool:
        """A loss that shifts never reads it. Any other tells the likeliest token from the least likely."""
        logits = self._forward(ids).logits[0, 0]
        firsts = int(logits.argmax()), int(logits.nan_to_num(neginf=0).argmin())
        one, other = (float(self._forward(ids, labels=[first, *ids[1:]]).loss) for first in firsts)
        return math.isclose(one, other, abs_tol=float(logits.max() - logits.median()) / (10 * len(ids)))


def mean_loss(scores: TokenScores, tokens: Any = None) -> torch.Tensor:
    """Divides by `tokens`, or else by those scored. Without any it is 0, as NaN would pass for divergence."""
    count = scores.label_mask.sum() if tokens is None else torch.as_tensor(tokens)
    return -scores.log_probs.sum() / count.clamp(min=1)
