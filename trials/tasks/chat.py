"""Learns the assistant's turns of conversations, through the model's chat template."""

import json
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar

import numpy

from trials.errors import InputError, SettingError
from trials.spec import Role, Settings
from trials.tasks.base import Option
from trials.tasks.causal_lm import LanguageModelTask
from trials.tasks.heads.base import Columns, Result
from trials.tasks.heads.chat import ChatHead
from trials.tasks.metrics.answers import EXACT_MATCH, on_answers
from trials.tasks.metrics.base import REFERENCE, Metric
from trials.tasks.metrics.losses import IGNORED_LABEL
from trials.tasks.metrics.private_sacrebleu import CHRF
from trials.tasks.models.generation_config import GENERATION, set_generation
from trials.tasks.tokenization import template_sources
from trials.tasks.tokenization.chat_template import ChatTemplate
from trials.tasks.tokenization.truncation import Lengths, truncation_notices
from trials.tasks.tokenization.turns import TemplateError

_TEMPLATE = Option(
    template_sources.KEY,
    None,
    f"The chat template: {template_sources.BUILT_IN}, a .jinja file, or a model that has one.",
    annotation=template_sources.TemplateSource | None,
)
_GENERATES = Option("training.predict_with_generate", False, "Whether evaluations score generated answers.")
_DROPS_THOUGHT = "drops_thought"


class ConversationTask(LanguageModelTask):
    """Holds what the tasks share whose model answers a list of messages."""

    head = ChatHead
    options: ClassVar[tuple[Option, ...]] = (_TEMPLATE, GENERATION)
    is_tokenized_ahead = True

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @classmethod
    def other_inputs(cls, settings: Settings) -> dict[str, str]:
        source = settings[_TEMPLATE.key]
        return {"chat template": template_sources.path_or_fingerprint(source)} if source else {}

    @classmethod
    def prepare_tokenizer(cls, tokenizer: Any, settings: Settings) -> None:
        if source := settings[_TEMPLATE.key]:
            tokenizer.chat_template = template_sources.read_template(source, tokenizer)

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        if settings[GENERATION.key].get("max_length"):
            raise SettingError(
                f"{GENERATION.key}.max_length", "it would count the prompt. Use max_new_tokens"
            )

    @classmethod
    def check_model(cls, config: Any, settings: Settings) -> None:
        super().check_model(config, settings)
        asked, positions = settings[GENERATION.key].get("max_new_tokens"), _positions(config)
        if asked and positions and asked >= positions:
            problem = (
                f"{settings['model.name']} has only {positions} positions, also for the prompt. Lower it"
            )
            raise SettingError(f"{GENERATION.key}.max_new_tokens", problem)

    @classmethod
    def check_tokenizer(cls, tokenizer: Any, config: Any, settings: Settings) -> None:
        source, name = settings[_TEMPLATE.key], settings["model.name"]
        key = _TEMPLATE.key if source else "model.name"
        if not tokenizer.chat_template:
            raise SettingError(key, f"{source or name} has no chat template. {template_sources.CHOICES}")
        try:
            ChatTemplate(tokenizer).stop_ids()
        except TemplateError as error:
            problem = f"the assistant's turns cannot be found with the template of {source or name}: {error}"
            raise SettingError(key, f"{problem}. {template_sources.CHOICES}") from None

    def load_model(self, source: str, **options: Any) -> Any:
        model = super().load_model(source, **options)
        config, positions = model.generation_config, _positions(model.config)
        chosen = self.settings[GENERATION.key]
        set_generation(config, chosen, ChatHead.usual_new_tokens(config, positions))
        config.do_sample = bool(config.do_sample)  # Left unset, `pipeline` would sample.
        config.eos_token_id = self.stop_ids(model)
        return model

    def stop_ids(self, model: Any) -> list[int]:
        """Returns the model's own end tokens, and the template's."""
        own = model.generation_config.eos_token_id
        own = [] if own is None else [own] if isinstance(own, int) else own
        return list(dict.fromkeys([*own, *self.template.stop_ids()]))


class Chat(ConversationTask):
    roles = (Role("messages", "conversation"),)
    metrics: ClassVar[dict[str, Metric]] = ConversationTask.metrics | {
        "exact_match": on_answers(EXACT_MATCH),
        "chrf": on_answers(CHRF),
    }
    options = (*ConversationTask.options, _GENERATES)

    @property
    def generates(self) -> bool:
        """Says whether evaluations answer each conversation, which takes far longer than the loss."""
        is_ranked_by_answers = self.objective in self.metrics and self.metrics[self.objective].statistics
        return bool(is_ranked_by_answers or self.settings.get(_GENERATES.key))

    def encode(self, rows: Columns) -> Columns:
        encoded = self.encode_for_trials(rows, [])
        return {name: encoded[name] for name in ("input_ids", "attention_mask", "labels")}

    def encode_for_trials(self, rows: Columns, labels: list[str]) -> Columns:
        conversations = list(map(json.loads, rows["messages"]))
        whole = [self.template.encode(each, None) for each in conversations]
        max_length = self.settings["data.max_length"]
        ids = [row[:max_length] for row, _ in whole]
        return {
            "input_ids": ids,
            "attention_mask": [[1] * len(row) for row in ids],
            "labels": [row[:max_length] for _, row in whole],
            "whole": [len(row) for row, _ in whole],
            "first_learned": [_first_learned(row) for _, row in whole],
            _DROPS_THOUGHT: list(map(self.template.drops_thought, conversations)),
            REFERENCE: rows["messages"],
        }

    def review_splits(self, splits: dict[str, Any]) -> dict[str, Any]:
        lengths = {
            name: Lengths(*(rows.data[column].to_numpy() for column in Lengths._fields))
            for name, rows in splits.items()
        }
        self.notices += truncation_notices(lengths, self.settings["data.max_length"])
        if count := sum(rows.data[_DROPS_THOUGHT].to_numpy().sum() for rows in splits.values()):
            self.notices.append(
                f"the chat template leaves out the thought of the last answer in {count:,} rows, so it is "
                f"not learned. To learn it, set {_TEMPLATE.key} to a template that writes it"
            )
        answered = [name for name in splits if name != "train" and self.generates]
        for name in answered:
            if count := sum("tool_calls" in json.loads(cell)[-1] for cell in splits[name][REFERENCE]):
                self.notices.append(
                    f"{count:,} {name} rows end in a tool call, which exact_match and chrf cannot score. "
                    "Rank by loss, or remove those rows"
                )
        return {
            name: rows.remove_columns(
                [*Lengths._fields, _DROPS_THOUGHT, *[REFERENCE] * (name not in answered)]
            )
            for name, rows in splits.items()
        }

    def example(self, rows: Iterable[dict[str, Any]]) -> list[tuple[str, str]]:
        row = next(each for each in rows if _first_learned(each["labels"]))
        runs = groupby(
            zip(row["input_ids"], row["labels"], strict=True), lambda pair: pair[1] != IGNORED_LABEL
        )
        return [
            ("trained" if is_learned else "", self.tokenizer.decode([token for token, _ in run]))
            for is_learned, run in runs
        ]

    def trainer_keywords(self, model: Any) -> dict[str, Any]:
        from trials.tasks.trainers.answering import AnsweringTrainer
        from trials.tasks.trainers.supervised import supervised_keywords

        keywords = supervised_keywords(self.tokenizer, self.notices)
        if self.generates:
            keywords |= {"trainer_class": AnsweringTrainer, "head": ChatHead(self, model)}
        return keywords

    def compute_metrics(self, prediction: Any) -> dict[str, float]:
        from trials.tasks.trainers.token_loss import as_texts

        scores = super().compute_metrics(prediction)
        if not self.generates:
            return scores
        texts = as_texts(prediction.label_ids), as_texts(prediction.predictions[-1])
        return scores | {name: metric(*texts) for name, metric in self.metrics.items() if metric.statistics}

    def example_losses(self, model: Any, batch: dict[str, Any]) -> Any:
        """Adds a last column, which says whether the row may have lost its end."""
        is_full = batch["attention_mask"].sum(-1).cpu() >= self.settings["data.max_length"]
        return numpy.column_stack([super().example_losses(model, batch), is_full])

    @classmethod
    def comparable_losses(cls, challenger: Any, champion: Any) -> tuple[Any, Any]:
        """Leaves out the rows that are cut at different places, or the longer template would win."""
        is_cut = (challenger[:, -1] + champion[:, -1]) > 0
        kept = ~is_cut | (challenger[:, 1] == champion[:, 1])
        if not challenger[kept, 1].any():
            raise InputError(
                "their templates or tokenizers differ, and the shorter data.max_length truncates every "
                "held-out row. Rank by chrf, which reads whole rows, or use another retrain.model"
            )
        return super().comparable_losses(challenger[kept], champion[kept])

    def decode_results(self, rows: Columns, results: Iterable[Result]) -> tuple[Any, ...]:
        references = [json.loads(cell)[-1]["content"] for cell in rows["messages"]]
        return references, [result["generated_text"] for result in results]


def _first_learned(labels: list[int]) -> int:
    return next((at for at, label in enumerate(labels) if label != IGNORED_LABEL), 0)


def _positions(config: Any) -> int | None:
    return getattr(config, "max_position_embeddings", None)
