"""Fine-tunes on labelled tokens with TRL's SFTTrainer."""

from typing import Any

from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from trials.tasks.trainers.next_token import EVALUATION_BATCH_SIZE, LanguageModelTrainer
from trials.tasks.trainers.private_trl import STOCK_DEFAULTS, TrlMixin
from trials.tasks.trainers.token_loss import token_collator


class SupervisedTrainer(LanguageModelTrainer, TrlMixin, SFTTrainer):
    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        return self.trl_loss(model, inputs, num_items_in_batch, self.args.label_smoothing_factor)


def supervised_keywords(tokenizer: Any, notices: list[str]) -> dict[str, Any]:
    """Returns a task's `trainer_keywords`."""
    return {
        "trainer_class": SupervisedTrainer,
        "arguments_class": SFTConfig,
        "args": STOCK_DEFAULTS | {"per_device_eval_batch_size": EVALUATION_BATCH_SIZE},
        "data_collator": token_collator(tokenizer),
        "notices": notices,
    }
