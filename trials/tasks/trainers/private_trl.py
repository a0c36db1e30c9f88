"""Adapts TRL's trainers to rows that are tokenized already, and to a chunked head. It uses private names."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainingArguments

from trials.batching.patching import replaced
from trials.tasks.metrics.chunked_head import TokenScores

# TRL turns on bf16 and checkpointing unasked, and the sweep's record would not show it.
STOCK_DEFAULTS = {
    "learning_rate": TrainingArguments.learning_rate,
    "bf16": False,
    "gradient_checkpointing": False,
    "activation_checkpointing": False,
    "remove_unused_columns": False,
}
# The constructors call these. TRL's own chunked head scores unlabelled tokens too, knows only plain heads and
# needs a compiler on a GPU. For adapters, they would add a second one to every checkpoint.
_SKIPPED = ("add_fused_lm_head", "is_peft_model", "hash_module")


class TrlMixin:
    """Comes just before TRL's trainer among the bases."""

    token_scores: Callable[..., TokenScores]

    def __init__(self, model: Any, args: Any, train_dataset: Any = None, **keywords: Any) -> None:
        trainer_class = next(each for each in type(self).__mro__ if each.__module__.startswith("trl."))
        module = sys.modules[trainer_class.__module__]
        if not getattr(model.config.get_text_config(), "output_router_logits", False):
            args.router_aux_loss_coef = 0.0  # As in transformers, only that key turns a router's loss on.
        trained = [(each, each.data) for each in model.parameters() if each.requires_grad]
        with ExitStack() as stack:
            # It warns that label smoothing needs whole logits.
            stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))
            for name in vars(module).keys() & _SKIPPED:
                stack.enter_context(replaced(module, name, lambda *args, **kwargs: None))
            # It insists on training rows, which the winner's check has none of.
            rows = Dataset.from_dict({"input_ids": [[0]]})
            super().__init__(model=model, args=args, train_dataset=rows, **keywords)  # type: ignore[call-arg]
        self.train_dataset = train_dataset
        for parameter, values in trained:
            if parameter.dtype != values.dtype:  # It casts the adapters of a quantized model to 16 bits.
                parameter.data = values.to(parameter.device)

    def trl_loss(
        self: Any, model: Any, inputs: Any, num_items: Any, label_smoothing: float = 0, **own: Any
    ) -> Any:
        """Returns TRL's loss, and drops its metrics, which are means of the micro-batches' means.

        The model gets the inputs in `own` in place of those that TRL derives.
        """

        def forward(fused_lm_head: bool, **given: Any) -> Any:
            scores = self.token_scores(model, given | own, label_smoothing)
            unused = torch.zeros_like(scores.log_probs)
            return SimpleNamespace(**vars(scores), entropy=unused, mean_logits=unused)

        with (
            replaced(self, "_metrics", defaultdict(lambda: defaultdict(list))),
            replaced(self, "_total_train_tokens", 0),
            replaced(self, "label_smoother", None),
        ):
            return super().compute_loss(forward, dict(inputs), False, num_items)  # type: ignore[misc]

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Writes none, since checkpoints are not published."""

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset

    def _precompute_ref_logps(self, dataset: Any, *args: Any) -> Any:
        return dataset

    def _send_telemetry(self) -> None:
        """Sends none."""
