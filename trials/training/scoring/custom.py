"""Scores a saved model with the build function or the script, and notes what the model was given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from trials.batching.microbatch.batch import tensors_in
from trials.batching.patching import replaced
from trials.errors import InputError
from trials.records import Caveat, Record, Scored
from trials.scoring.evaluation import OWN_SECTION, Evaluation
from trials.spec import Settings, TrialSpec
from trials.tasks.models.hub_kernels import asks_for_kernels, default_use_kernels
from trials.training.callbacks.reporter import Send, real_metrics
from trials.training.saving.weights import checksum_in_use, load_custom_model
from trials.training.scoring.hashing import first_examples, hash_of, hash_of_all
from trials.training.trial_trainer import TrialTrainer, open_trainer

CALLS_SAMPLED, VALUES_SAMPLED = 8, 32


def score_custom(spec: TrialSpec, send: Send) -> None:
    """Sends an `Evaluation` of the folder `model.name`. Without one, it is of the untrained model."""
    folder = spec.settings.get("model.name")
    settings = Settings({**spec.settings, "model": spec.settings["model"][OWN_SECTION]})
    spec = replace(spec, settings=settings, workers=1)
    if folder and not spec.model_dir.exists():  # A script may load its best checkpoint from there.
        spec.model_dir.parent.mkdir(parents=True, exist_ok=True)
        spec.model_dir.symlink_to(folder)
    records: list[Record] = []
    with (
        default_use_kernels(asks_for_kernels(settings)),
        open_trainer(spec, records.append, finish=lambda script: script.test(bool(folder))) as opened,
    ):
        try:
            evaluation = _evaluate(opened, folder and Path(folder), spec.metric)
        finally:
            opened.trainer.end()
    caveats = [each.text for each in records if isinstance(each, Caveat)]
    if caveats and evaluation.name_of(spec.metric) not in evaluation.metrics:
        raise InputError(caveats[0])
    send(Scored(replace(evaluation, caveats=caveats)))


def _evaluate(opened: TrialTrainer, folder: Path | None, metric: str) -> Evaluation:
    trainer = opened.trainer
    if folder is not None:
        load_custom_model(trainer, folder)
    weights, train_loader, seen = checksum_in_use(trainer.model), trainer.get_train_dataloader(), None
    if folder is None:
        sets = trainer.eval_dataset
        names = list(sets) if isinstance(sets, dict) else [] if sets is None else [None]
        seen = hash_of_all([train_loader, *map(trainer.get_eval_dataloader, names)])
    train = first_examples(train_loader, trainer.label_names)
    label_names, vocabulary = _label_names(trainer.model), _vocabulary(trainer)
    set_seed(0)  # Both models get the same random masks.
    with _evaluation_loops(trainer) as loops, _model_calls(trainer.model) as (calls, outputs):
        metrics = opened.test_metrics()
    found = Evaluation(metrics, weights, None, train, outputs, label_names, vocabulary)
    found = replace(found, validation_names=_validation_names(trainer))
    loader = _test_loader(loops, metrics, found.name_of(metric))
    test = None if loader is None else first_examples(loader, trainer.label_names)
    tested = seen and hash_of_all([each for each, _ in loops])
    # An evaluator keeps its examples to itself, so only the model's inputs and its scores show them.
    fingerprint = tested and hash_of([seen, tested, weights, [calls, metrics] if loader is None else None])
    return replace(found, test=test, fingerprint=fingerprint)


def _validation_names(trainer: Any) -> list[str]:
    """Returns the names with which the validation metrics begin."""
    sets, own = trainer.eval_dataset, getattr(trainer, "evaluator", None)
    named = (getattr(each, "name", "") for each in (own, *getattr(own, "evaluators", ())))
    return [str(name) for name in (*(sets if isinstance(sets, dict) else ()), *named) if name]


@contextmanager
def _evaluation_loops(trainer: Any) -> Iterator[list[tuple[Any, dict[str, Any]]]]:
    """Collects the loader and the metrics of each evaluation."""
    loops, run = [], trainer.evaluation_loop

    def evaluation_loop(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        output = run(dataloader, *args, **kwargs)
        loops.append((dataloader, dict(output.metrics or {})))
        return output

    with replaced(trainer, "evaluation_loop", evaluation_loop):
        yield loops


def _test_loader(loops: list[tuple[Any, dict[str, Any]]], metrics: dict[str, float], metric: str) -> Any:
    """Finds the evaluation that gave the metric. If a subclass computes it later, its prefix tells."""

    def signs(found: dict[str, Any]) -> tuple[bool, int, bool]:
        values = real_metrics(found)
        has_it = any(name.endswith(f"_{metric}") and values[name] == metrics.get(metric) for name in values)
        shared = set(values.values()).intersection(metrics.values())
        return has_it, len(shared), any(name.startswith(("test_", "predict_")) for name in found)

    ranked = sorted((loop for loop in loops if any(signs(loop[1]))), key=lambda loop: signs(loop[1]))
    return ranked[-1][0] if ranked else None


@contextmanager
def _model_calls(model: Any) -> Iterator[tuple[list[str], dict[str, list[float]]]]:
    """Hashes the inputs of each call, and samples what the first calls return, but for the loss."""
    samples: dict[str, list[float]] = {}
    calls: list[str] = []

    def before(module: Any, args: Any, kwargs: Any) -> None:  # A model may change its inputs.
        calls.append(hash_of(list(tensors_in([args, kwargs]))))

    def after(module: Any, args: Any, output: Any) -> None:
        if len(calls) > CALLS_SAMPLED:
            return
        if isinstance(output, Mapping):
            output = [each for name, each in output.items() if "loss" not in str(name)]
        for each in tensors_in(output):
            if each.is_floating_point() and each.numel() > 1:
                places = torch.arange(VALUES_SAMPLED, device=each.device) * each.numel() // VALUES_SAMPLED
                values = each.detach().take(places).float().nan_to_num(0, 0, 0).tolist()
                samples.setdefault(calls[-1], values)

    with model.register_forward_pre_hook(before, with_kwargs=True), model.register_forward_hook(after):
        yield calls, samples


def _label_names(model: Any) -> list[str] | None:
    names = getattr(getattr(model, "config", None), "id2label", None)
    return [str(names[key]) for key in sorted(names, key=int)] if isinstance(names, dict) else None


def _vocabulary(trainer: Any) -> str | None:
    owners = (trainer.processing_class, trainer.data_collator)
    tokenizers = (getattr(each, "tokenizer", each) for each in owners)
    return next((hash_of(each.get_vocab()) for each in tokenizers if hasattr(each, "get_vocab")), None)
