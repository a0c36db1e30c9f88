"""Fine-tunes on conversations, and in evaluation also answers them as `predict` would."""

import json
from collections import defaultdict
from typing import Any

import torch

from trials.batching.memory.oom_guard import OomGuard
from trials.tasks.heads.base import Head, Result
from trials.tasks.metrics.base import REFERENCE
from trials.tasks.trainers.supervised import SupervisedTrainer
from trials.tasks.trainers.token_loss import as_tensor


class AnsweringTrainer(SupervisedTrainer):
    """Adds each answer to the predictions, and gives its reference as the label.

    Args:
        head: The task's head. An evaluation row has its whole conversation under `REFERENCE`.
    """

    _oom_guard: OomGuard | None = None  # AutoBatchMixin sets it, and it counts the trial's OOM errors.

    def __init__(self, head: Head, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._head = head

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        loss, predictions, labels = super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if prediction_loss_only:
            return loss, predictions, labels
        conversations = list(map(json.loads, inputs[REFERENCE]))
        before = self._head.oom_count
        try:
            answers = self._answers([json.dumps(each[:-1]) for each in conversations])
        finally:
            if self._oom_guard is not None:
                self._oom_guard.oom_count += self._head.oom_count - before
        references = [each[-1]["content"] for each in conversations]
        return loss, (*predictions, as_tensor(answers)), as_tensor(references)

    @torch.no_grad()
    def _answers(self, prompts: list[str]) -> list[str]:
        """Runs together only prompts that cannot change each other's answers. Evaluation splits on OOM."""
        items, groups = self._head.items({"messages": prompts}), defaultdict(list)
        answers: dict[int, Result] = {}
        for at, item in enumerate(items):
            groups[(None, at) if item.kind is None else item.kind].append(at)
        with self.accelerator.autocast():
            for group in groups.values():
                answers |= dict(zip(group, self._head.run([items[at].content for at in group]), strict=True))
        return [answers[at].get("generated_text", "") for at in range(len(items))]
