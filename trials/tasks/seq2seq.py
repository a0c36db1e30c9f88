"""Generates a target text from a source text, as in translation and summarisation."""

from functools import partial
from typing import Any, ClassVar

from trials.errors import SettingError
from trials.spec import Role, Settings
from trials.tasks.base import Option, Task
from trials.tasks.heads.base import Columns
from trials.tasks.heads.generation import GenerationHead
from trials.tasks.metrics.base import REFERENCE, Metric
from trials.tasks.metrics.losses import IGNORED_LABEL, LOSS, cross_entropies
from trials.tasks.metrics.private_sacrebleu import BLEU, CHRF
from trials.tasks.models.generation_config import GENERATION, set_generation
from trials.tasks.models.languages import check_languages, first_tokens, has_language_tags
from trials.tasks.models.positions import max_tokens

# It is smaller than other tasks', as the loss needs a logit for every token and word of the vocabulary.
EVALUATION_BATCH_SIZE = 32


class Seq2Seq(Task):
    roles = (Role("text", "text"), Role("target", "text"))
    metrics: ClassVar[dict[str, Metric]] = {"bleu": BLEU, "chrf": CHRF, "loss": LOSS}
    head = GenerationHead
    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    options = (
        GENERATION,
        Option("data.max_target_length", 128, "Targets are truncated to this many tokens.", bounds={"ge": 1}),
        Option("data.prefix", "", "Text put before every input, such as an instruction.", is_per_model=True),
    )

    def encode(self, rows: Columns) -> Columns:
        sources = [self.settings["data.prefix"] + text for text in rows["text"]]
        targets = self.tokenize(
            text_target=rows["target"], max_length=self.settings["data.max_target_length"]
        )
        answers = {"labels": targets["input_ids"], REFERENCE: rows["target"]}
        return self.tokenize(sources, return_token_type_ids=False) | answers

    @classmethod
    def recognises(cls, architecture: str, config: dict[str, Any]) -> bool:
        if architecture.endswith(("LMHeadModel", "EncoderDecoderModel")):
            return config.get("is_encoder_decoder", False)
        generates = architecture.endswith(("ForConditionalGeneration", "MTModel"))
        return generates and config.get("is_encoder_decoder", True)

    @classmethod
    def check_model(cls, config: Any, settings: Settings) -> None:
        limit = max_tokens(getattr(config, "decoder", config))
        if limit and limit < settings["data.max_target_length"]:
            problem = f"{settings['model.name']} writes at most {limit} tokens. Lower it to that"
            raise SettingError("data.max_target_length", problem)

    @classmethod
    def check_tokenizer(cls, tokenizer: Any, config: Any, settings: Settings) -> None:
        if has_language_tags(tokenizer):
            check_languages(tokenizer, config, settings)

    def load_model(self, source: str, **options: Any) -> Any:
        model, settings = super().load_model(source, **options), self.settings
        model.config.prefix = settings["data.prefix"]  # The pipelines of transformers look for it there.
        for name, token in first_tokens(self.tokenizer, model.config).items():
            setattr(model.generation_config, name, token)
        set_generation(model.generation_config, settings[GENERATION.key], settings["data.max_target_length"])
        return model

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.generating import GeneratingTrainer
        from trials.tasks.trainers.token_loss import token_collator

        collate = token_collator(self.tokenizer)
        if model.config.model_type == "fsmt":  # Left to itself, it feeds its decoder the source.
            collate = partial(_with_decoder_inputs, collate, model.config)
        return {
            "trainer_class": GeneratingTrainer,
            "data_collator": collate,
            "args": {"per_device_eval_batch_size": EVALUATION_BATCH_SIZE, "remove_unused_columns": False},
        }

    def decode_evaluation(self, prediction: Any) -> tuple[Any, ...]:
        from trials.tasks.trainers.token_loss import as_texts

        generated = [row[row != IGNORED_LABEL].tolist() for row in prediction.predictions]
        return as_texts(prediction.label_ids), self.tokenizer.batch_decode(
            generated, skip_special_tokens=True
        )

    def example_losses(self, model: Any, batch: dict[str, Any]) -> list[tuple[float, int]]:
        return cross_entropies(model(**batch).logits, batch["labels"])  # The decoder reads the labels.


def _with_decoder_inputs(collate: Any, config: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    batch = collate(rows)
    shifted = batch["labels"].roll(1, dims=1)
    shifted[:, 0] = config.decoder_start_token_id
    return batch | {"decoder_input_ids": shifted.masked_fill(shifted == IGNORED_LABEL, config.pad_token_id)}
