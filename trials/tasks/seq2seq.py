"""Generates a target text from a source text, as in translation and summarisation."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import transformers

from trials.errors import InputError
from trials.spec import Goal, Role
from trials.tasks.base import IGNORED_LABEL, REFERENCE, Option, Task

# Smaller than other tasks', as the loss needs a logit for every token and word of the vocabulary.
EVALUATION_BATCH_SIZE = 32
_ONLY_WITH_BEAMS = ("length_penalty", "early_stopping")
_ONLY_WITH_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


class Seq2Seq(Task):
    roles = (Role("text", "text"), Role("target", "text"))
    metrics: ClassVar[dict[str, Goal]] = {"bleu": "maximize", "chrf": "maximize", "loss": "minimize"}
    options = (
        Option("model.generation", {}, "GenerationConfig overrides, for tasks that generate text."),
        Option("data.max_target_length", 128, "Targets are truncated to this many tokens.", bounds={"ge": 1}),
        Option("data.prefix", "", "Text put before every input, such as an instruction."),
    )
    peft_task = "SEQ_2_SEQ_LM"

    def encode(self, rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        sources = [self.settings["data.prefix"] + text for text in rows["text"]]
        targets = self.tokenize(
            text_target=rows["target"], max_length=self.settings["data.max_target_length"]
        )
        answers = {"labels": targets["input_ids"], REFERENCE: rows["target"]}
        return self.tokenize(sources, return_token_type_ids=False) | answers

    def load_model(self, source: str, **options: Any) -> Any:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, **options)
        model.config.prefix = self.settings["data.prefix"]  # where transformers' pipelines look for one
        _set_generation(
            model.generation_config,
            self.settings["model.generation"],
            self.settings["data.max_target_length"],
        )
        return model

    def trainer_parts(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.generating import GeneratingTrainer
        from trials.tasks.trainers.token_loss import token_collator

        return {
            "trainer_class": GeneratingTrainer,
            "data_collator": token_collator(self.tokenizer),
            "compute_metrics": self._scores,
            "args": {"per_device_eval_batch_size": EVALUATION_BATCH_SIZE, "remove_unused_columns": False},
        }

    def _scores(self, prediction: Any) -> dict[str, float]:
        from trials.tasks.trainers.token_loss import references_of

        generated = [row[row != IGNORED_LABEL].tolist() for row in prediction.predictions]
        texts = self.tokenizer.batch_decode(generated, skip_special_tokens=True)
        return text_scores(references_of(prediction), texts)


def text_scores(references: Sequence[str], generated: Sequence[str]) -> dict[str, float]:
    from sacrebleu.metrics import BLEU, CHRF

    metrics = {"bleu": BLEU(force=True), "chrf": CHRF()}  # `force` only silences advice on tokenised text
    return {name: metric.corpus_score(generated, [references]).score for name, metric in metrics.items()}


def _set_generation(config: Any, chosen: Mapping[str, Any], max_target_length: int) -> None:
    """On the model's own generation config, which is saved with it."""
    chosen = {name: value for name, value in chosen.items() if value is not None}
    limit = None if "max_length" in chosen else max_target_length
    for name, value in ({"max_length": None, "max_new_tokens": limit} | chosen).items():
        setattr(config, name, value)
    # Saving refuses a setting that has no effect, which sweeping num_beams or do_sample leaves behind.
    idle = [] if config.do_sample else list(_ONLY_WITH_SAMPLING)
    for name in idle + ([] if (config.num_beams or 1) > 1 else list(_ONLY_WITH_BEAMS)):
        setattr(config, name, None)
    try:
        config.validate(strict=True)
    except ValueError as error:
        raise InputError(f"model.generation: {' '.join(str(error).split())}") from error
