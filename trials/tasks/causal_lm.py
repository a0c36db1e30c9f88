"""Predicts the next token: of a whole text, or of the target that follows a prompt."""

from typing import Any, ClassVar

from trials.errors import SettingError
from trials.spec import Role, Settings
from trials.tasks.base import Task
from trials.tasks.heads.base import Columns
from trials.tasks.heads.generation import GenerationHead
from trials.tasks.metrics.base import Metric
from trials.tasks.metrics.losses import (
    IGNORED_LABEL,
    LOSS,
    PERPLEXITY,
    TOKEN_ACCURACY,
    token_statistics,
)


class CausalLMHead(GenerationHead):
    def encode(self, rows: Columns) -> Columns:
        """Gives a prompt no end token, and truncates a long one at its start, as training does."""
        start, max_length = self.task.start_ids(), self.task.settings["data.max_length"]
        if self.positions:
            max_length = min(max_length, self.positions - self.options["max_new_tokens"])
        prompts = [start + ids[-max(max_length - len(start), 1) :] for ids in self.task.prompts(rows["text"])]
        return {"input_ids": prompts, "attention_mask": [[1] * len(ids) for ids in prompts]}


class LanguageModelTask(Task):
    """Holds what the tasks share that score a decoder's next tokens."""

    metrics: ClassVar[dict[str, Metric]] = {
        "loss": LOSS,
        "perplexity": PERPLEXITY,
        "token_accuracy": TOKEN_ACCURACY,
    }
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    usual_space: ClassVar[dict[str, Any]] = Task.usual_space | {"training.batch_size": [8, 16, 32]}
    shares_max_length = True
    _chunked_head: Any = None

    @classmethod
    def check_model(cls, config: Any, settings: Settings) -> None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
        overrides = settings["model.config"]
        # XLM calls it `causal`.
        is_decoder = any(overrides.get(key, getattr(config, key, False)) for key in ("is_decoder", "causal"))
        if is_encoder and not is_decoder:
            raise SettingError(
                "model.name",
                f"{settings['model.name']} is an encoder, and would see the tokens that it must predict. "
                "Choose a decoder, or set model.config.is_decoder: true",
            )

    def chunked_head(self, model: Any) -> Any:
        from trials.tasks.metrics.chunked_head import ChunkedHead

        self._chunked_head = self._chunked_head or ChunkedHead(model)
        return self._chunked_head

    def example_losses(self, model: Any, batch: dict[str, Any]) -> Any:
        return token_statistics(*(each.cpu() for each in self.chunked_head(model)(batch).by_example()))

    def compute_metrics(self, prediction: Any) -> dict[str, float]:
        rows = token_statistics(*prediction.predictions[:2])
        return {name: metric.score(rows) for name, metric in self.metrics.items() if not metric.statistics}


class CausalLM(LanguageModelTask):
    roles = (Role("text", "text"), Role("target", "text", required=False))
    head = CausalLMHead

    def encode(self, rows: Columns) -> Columns:
        start, eos = self.start_ids(), self.tokenizer.eos_token_id
        end = [] if eos is None else [eos]
        targets = [ids + end for ids in self._plain_ids(rows.get("target", rows["text"]))]
        prompts = self.prompts(rows["text"]) if "target" in rows else [[] for _ in targets]
        encoded: Columns = {"input_ids": [], "attention_mask": [], "labels": []}
        max_length = self.settings["data.max_length"] - len(start)
        for whole_prompt, whole_target in zip(prompts, targets, strict=True):
            prompt, target = _truncate(whole_prompt, whole_target, max_length)
            ids = start + prompt + target or [self.tokenizer.pad_token_id]
            unscored = max(len(start + prompt), 1)
            encoded["input_ids"].append(ids)
            encoded["attention_mask"].append([1] * len(ids))
            encoded["labels"].append([IGNORED_LABEL] * unscored + ids[unscored:])
        return encoded

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        has_lm_head = architecture.endswith("LMHeadModel") and not config.get("is_encoder_decoder")
        return has_lm_head or architecture.endswith("ForCausalLM")

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.next_token import EVALUATION_BATCH_SIZE, NextTokenTrainer
        from trials.tasks.trainers.token_loss import token_collator

        return {
            "trainer_class": NextTokenTrainer,
            "data_collator": token_collator(self.tokenizer),
            "notices": self.notices,
            "args": {"per_device_eval_batch_size": EVALUATION_BATCH_SIZE},
        }

    def start_ids(self) -> list[int]:
        """Returns the bos token, if the tokenizer adds one."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer("a")["input_ids"][0] == bos else []

    def prompts(self, texts: list[str]) -> list[list[int]]:
        """Tokenises prompts. An empty one gets a stand-in, since a token must precede any prediction."""
        bos = self.tokenizer.bos_token_id
        stand_in = [] if self.start_ids() else [self.tokenizer.pad_token_id if bos is None else bos]
        return [ids or stand_in for ids in self._plain_ids(texts)]

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _truncate(prompt: list[int], target: list[int], max_length: int) -> tuple[list[int], list[int]]:
    """Shortens the longer one first: a prompt loses its start, and a target its end."""
    target = target[: max(max_length - len(prompt), max_length // 2)]
    return prompt[max(len(prompt) + len(target) - max_length, 0) :], target
