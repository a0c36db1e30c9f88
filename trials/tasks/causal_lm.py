"""Predicts the next token: of a whole text, or of the target that follows a prompt."""

from typing import Any, ClassVar

import transformers

from trials.spec import Goal, Role
from trials.tasks.base import IGNORED_LABEL, Task, logits_of

# Each token has a logit for the whole vocabulary, and a CPU without a limit is killed, not refused.
EVALUATION_BATCH_SIZE = 8


class CausalLM(Task):
    roles = (Role("text", "text"), Role("target", "text", required=False))
    metrics: ClassVar[dict[str, Goal]] = {"loss": "minimize", "perplexity": "minimize"}
    peft_task = "CAUSAL_LM"

    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        start = [bos] if self.tokenizer("a")["input_ids"][0] == bos else []
        end = [] if eos is None else [eos]
        targets = [ids + end for ids in self._plain_ids(rows.get("target", rows["text"]))]
        if "target" in rows:
            # The target's first token is scored only if something comes before it.
            stand_in = [] if start else [self.tokenizer.pad_token_id if bos is None else bos]
            prompts = [ids or stand_in for ids in self._plain_ids(rows["text"])]
        else:
            prompts = [[] for _ in targets]
        encoded: dict[str, list[Any]] = {"input_ids": [], "attention_mask": [], "labels": []}
        room = self.settings["data.max_length"] - len(start)
        for whole_prompt, whole_target in zip(prompts, targets, strict=True):
            prompt, target = _cut(whole_prompt, whole_target, room)
            ids = start + prompt + target or [self.tokenizer.pad_token_id]
            unscored = max(len(start + prompt), 1)
            encoded["input_ids"].append(ids)
            encoded["attention_mask"].append([1] * len(ids))
            encoded["labels"].append([IGNORED_LABEL] * unscored + ids[unscored:])
        return encoded

    def load_model(self, source: str, **options: Any) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(source, **options)

    def trainer_parts(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.token_loss import TokenLossTrainer, token_collator

        return {
            "trainer_class": TokenLossTrainer,
            "data_collator": token_collator(self.tokenizer),
            "preprocess_logits_for_metrics": _loss_of_each_row,
            "compute_metrics": _perplexity,
            "args": {"per_device_eval_batch_size": EVALUATION_BATCH_SIZE},
        }

    def _plain_ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]


def _cut(prompt: list[int], target: list[int], room: int) -> tuple[list[int], list[int]]:
    """The longer gives way first: a prompt loses its start, and a target its end."""
    target = target[: max(room - len(prompt), room // 2)]
    return prompt[max(len(prompt) + len(target) - room, 0) :], target


def _loss_of_each_row(outputs: Any, labels: Any) -> Any:
    """The sum over the row's tokens, so that no logits are kept. It is free of label smoothing."""
    import torch

    return torch.stack(
        [
            torch.nn.functional.cross_entropy(logits[:-1].float(), row[1:], reduction="sum")
            for logits, row in zip(logits_of(outputs), labels, strict=True)
        ]
    )


def _perplexity(prediction: Any) -> dict[str, float]:
    import numpy

    tokens = (prediction.label_ids != IGNORED_LABEL).sum()
    with numpy.errstate(over="ignore", invalid="ignore"):
        return {"perplexity": float(numpy.exp(prediction.predictions.sum(dtype=float) / tokens))}
