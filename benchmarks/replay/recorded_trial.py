"""Builds the trials whose curves are recorded. Each evaluation scores the validation and the test rows."""

from pathlib import Path
from typing import Any

import numpy
import pandas
import peft
import transformers
from torch import nn

from trials.spec import Settings
from trials.tasks.metrics.entities import ENTITY_METRICS
from trials.tasks.metrics.losses import IGNORED_LABEL

EARLY_EPOCHS = (0.25, 0.5)
MAX_HELD_OUT = 400

Row = dict[str, Any]


class EvaluateEarly(transformers.TrainerCallback):
    """Logs and evaluates at the first step that reaches each of the early epochs."""

    def __init__(self) -> None:
        self._due = list(EARLY_EPOCHS)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._due and state.epoch >= self._due[0]:
            del self._due[0]
            control.should_log = control.should_evaluate = True


def build(settings: Settings) -> dict[str, Any]:
    name, data = settings["model.name"], settings["data"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, validation, test = _splits(data)
    is_tagging = data["text"] == "tokens"
    labels = sorted(set(pandas.concat([train, validation, test])["label"].explode()))
    train_rows, held_out = (
        _encoded(frame, tokenizer, labels, is_tagging, data["max_length"])
        for frame in (train, pandas.concat([validation, test]))
    )
    kind = "Token" if is_tagging else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
        name, num_labels=len(labels)
    )
    _keep_used_embeddings(model, train_rows + held_out)
    if lora := settings.get("model.lora"):
        adapters = peft.LoraConfig(
            r=lora["rank"], lora_alpha=16, target_modules="all-linear", task_type="SEQ_CLS"
        )
        model = peft.get_peft_model(model, adapters)

    def scores(prediction: Any) -> dict[str, float]:
        parts = {"score": slice(len(validation)), "test_score": slice(len(validation), None)}
        return {
            key: _score(prediction.label_ids[part], prediction.predictions[part], labels)
            for key, part in parts.items()
        }

    return {
        "model": model,
        "train_dataset": train_rows,
        "eval_dataset": held_out,
        "data_collator": transformers.DataCollatorForTokenClassification(tokenizer)
        if is_tagging
        else transformers.DataCollatorWithPadding(tokenizer),
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        "compute_metrics": scores,
        "callbacks": [EvaluateEarly()],
    }


def _splits(data: dict[str, Any]) -> tuple[pandas.DataFrame, ...]:
    """Returns training, validation and test rows. The two halves share only the test rows."""

    def read(names: list[str]) -> pandas.DataFrame:
        paths = [Path(data["folder"], name) for name in names]
        frame = pandas.concat(
            pandas.read_csv(path) if path.suffix == ".csv" else pandas.read_json(path, lines=True)
            for path in paths
        )
        frame = pandas.DataFrame({"text": frame[data["text"]], "label": frame[data["label"]]})
        # Of GoEmotions, this keeps the comments that have one label.
        return frame[frame["label"].map(lambda label: "|" not in label)].sample(frac=1, random_state=0)

    train, held_out, half = read(data["train"]), read(data["held_out"]), data["half"]
    return train[half::2][: data["rows"]], held_out[half::3][:MAX_HELD_OUT], held_out[2::3][:MAX_HELD_OUT]


def _encoded(
    frame: pandas.DataFrame, tokenizer: Any, labels: list[str], is_tagging: bool, length: int
) -> list[Row]:
    batch = tokenizer(list(frame["text"]), is_split_into_words=is_tagging, truncation=True, max_length=length)
    rows = []
    for at, label in enumerate(frame["label"]):
        if is_tagging:
            words = batch.word_ids(at)
            target: Any = [
                IGNORED_LABEL if word in (None, before) else labels.index(label[word])
                for word, before in zip(words, [None, *words], strict=False)
            ]
        else:
            target = labels.index(label)
        rows.append({"input_ids": batch["input_ids"][at], "labels": target})
    return rows


def _keep_used_embeddings(model: Any, rows: list[Row]) -> None:
    """Drops the embeddings that no row reads. They change no score, and are most of the optimizer's work."""
    used = sorted({0, *(token for row in rows for token in row["input_ids"])})
    new_ids = {token: at for at, token in enumerate(used)}
    for row in rows:
        row["input_ids"] = [new_ids[token] for token in row["input_ids"]]
    weights = model.get_input_embeddings().weight.detach()[used]
    model.set_input_embeddings(nn.Embedding.from_pretrained(weights, freeze=False, padding_idx=0))
    model.config.vocab_size = len(used)


def _score(answers: numpy.ndarray, predictions: numpy.ndarray, labels: list[str]) -> float:
    """Returns the accuracy of classes, or the entity F1 of tags."""
    if answers.ndim == 1:
        return float((answers == predictions).mean())
    f1, is_word = ENTITY_METRICS["f1"], answers != IGNORED_LABEL
    true, predicted = (
        [[labels[tag] for tag in row[kept]] for row, kept in zip(each, is_word, strict=True)]
        for each in (answers, predictions)
    )
    return float(f1.aggregate(numpy.array(f1.statistics(true, predicted))))
