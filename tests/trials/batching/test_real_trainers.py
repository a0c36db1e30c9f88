"""TRL's trainers, vision-language models, masked LM and speech models train as under the stock Trainer."""

import gc
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy
import pytest
import transformers

from tests.trials.batching import fork_server, ranks
from tests.trials.batching.real_trainers import (
    BATCH_SIZE,
    BUILDERS,
    TRAINING_EXAMPLES,
    dpo,
    grpo,
    kto,
    wav2vec2,
)
from tests.trials.batching.support import arguments, logged, weight_gap
from trials.batching import AutoBatchMixin, CannotSplit
from trials.batching.sizing import size_finder
from trials.training.callbacks.outbox import Outbox
from trials.training.callbacks.reporting_mixin import ReportingMixin
from trials.units import MB

EPOCHS = 2
# These vary another case, so they run only whole on one worker and split on two.
VARIANTS = ("llava", "masked-lm-seeded", "wav2vec2-summed-group-norm", "whisper")
WHOLE_AND_SPLIT = [(1, None), (2, 3)]
DPO_IN_FULL = partial(dpo, count=64)
AUGMENTED_SPEECH = partial(wav2vec2, is_random=True)


def run(team, build, is_stock=False, batch_size=BATCH_SIZE, steps=-1, weights=None, **options):
    """Trains, unless `weights` are given, and then evaluates and predicts."""
    multiprocessing.current_process().name = "MainProcess"  # A seeded collator refuses any other.
    transformers.set_seed(0)
    cls, keywords = build()
    if not is_stock:
        cls, keywords = type("Ours", (ReportingMixin, AutoBatchMixin, cls), {}), keywords | {"team": team}
    arguments_class, fields = keywords.pop("args", (transformers.TrainingArguments, {}))
    sizes = {"per_device_train_batch_size": batch_size, "per_device_eval_batch_size": BATCH_SIZE}
    # Clipping would hide a gradient of the wrong scale.
    fields = sizes | {"max_steps": steps, "num_train_epochs": EPOCHS, "max_grad_norm": 0} | fields
    with TemporaryDirectory() as folder:
        trainer = cls(args=arguments(folder, arguments_class, **fields), **keywords | options)
        trainer.remove_callback(transformers.PrinterCallback)
        if is_stock:
            vars(trainer).update(
                dict.fromkeys(("settled_batch_size", "oom_count", "peak_memory_mb", "exactness"))
            )
        batches = []
        trainer.reporter = SimpleNamespace(
            record_batch=lambda examples, loss: batches.append(examples),
            record_loop=lambda *_: None,
            record_evaluation=lambda *_: None,
            outbox=Outbox(print),
            best=SimpleNamespace(store=lambda: None),
        )
        if weights is None:
            trainer.train()
        else:
            trainer.model.load_state_dict(weights)
        if trainer.eval_dataset is None:
            return ranks.outcome(trainer)
        transformers.set_seed(1)
        trainer.evaluate()
        transformers.set_seed(2)
        predicted = trainer.predict(trainer.eval_dataset)
    logits = predicted.predictions[0] if isinstance(predicted.predictions, tuple) else predicted.predictions
    found = {"logits": logits, "labels": predicted.label_ids, "batches": batches}
    if is_stock:
        return ranks.outcome(trainer, **found, is_real=real_positions(trainer, logits.shape[1]))
    return ranks.outcome(trainer, **found, split_dependent_metrics=trainer.split_dependent_metrics)


def real_positions(trainer, width):
    """Says which logits are not those of padding, which a micro-batch may drop."""
    batch = next(iter(trainer.get_eval_dataloader()))
    if "input_values" in batch:
        return trainer.model._get_feature_vector_attention_mask(width, batch["attention_mask"]).numpy()
    if "input_ids" not in batch:
        return batch["labels"].numpy() != -100
    return batch["input_ids"].numpy() != 0


def on_workers(workers, *args, **kwargs):
    if workers == 1:
        return [run(None, *args, **kwargs)]
    call = pickle.dumps(partial(ranks._as_rank, workers, "cpu", run, args, kwargs))
    answers = fork_server._fork(workers, call, "cpu")
    assert answers is not None, "a process hangs"
    return [pickle.loads(answer) for answer in answers]


def start_server():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    import huggingface_hub
    from trl import DPOTrainer, GRPOTrainer, KTOTrainer, SFTTrainer  # noqa: F401

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each Trainer that it builds.
    size_finder.TRANSIENT_OOM_SECONDS = 0
    gc.freeze()  # Every OOM collects garbage.


def answer(call):
    """Pickles by value, where `multiprocessing` would share each tensor through a file."""
    return pickle.dumps(call())


@pytest.fixture(scope="module")
def trained():
    """Returns each worker's outcome. They fork from a process of their own, as the usual one hides TRL."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_server) as server:

        def trained(build, workers=1, **options):
            call = partial(on_workers, workers, build, **options)
            outcomes = pickle.loads(server.submit(answer, call).result())
            for each in outcomes:
                if isinstance(each, Exception):
                    raise each
            return outcomes

        yield trained


@pytest.fixture(scope="module")
def stock(trained):
    return cache(lambda build, **options: trained(build, is_stock=True, **options)[0])


def assert_same_evaluation(ours, stock):
    assert logged(ours, "eval_loss") == pytest.approx(logged(stock, "eval_loss"), rel=1e-5)
    assert ours.logits.shape == stock.logits.shape
    is_real = stock.is_real[: len(stock.logits)]
    numpy.testing.assert_allclose(ours.logits[is_real], stock.logits[is_real], atol=1e-4)
    is_real = is_real if is_real.shape == stock.labels.shape else slice(None)
    numpy.testing.assert_array_equal(ours.labels[is_real], stock.labels[is_real])


def assert_as_stock(outcomes, stock, examples=EPOCHS * TRAINING_EXAMPLES):
    assert min(logged(stock, "grad_norm")) > 0.01
    for ours in outcomes:
        assert ours.exactness == "exact"
        assert sum(ours.batches) == examples
        assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-5)
        assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-4)
        assert weight_gap(stock, ours) < 1e-5
        assert weight_gap(outcomes[0], ours) == 0
        assert_same_evaluation(ours, stock)


def half_of_the_memory(trained, build, **options):
    (whole,) = trained(build, memory_limit="1GB", splitting="never", steps=1, **options)
    return int(whole.peak_memory_mb * MB / 2)


@pytest.mark.parametrize(
    ("name", "workers", "most"),
    [
        (name, workers, most)
        for name in BUILDERS
        for workers, most in (WHOLE_AND_SPLIT if name in VARIANTS else product([1, 2], [None, 3]))
    ],
)
def test_it_trains_and_evaluates_as_stock_does(trained, stock, name, workers, most):
    expected = stock(BUILDERS[name])
    outcomes = trained(BUILDERS[name], workers, max_micro_batch=most)
    assert_as_stock(outcomes, expected)
    assert {ours.settled_batch_size for ours in outcomes} == {most or BATCH_SIZE // workers}


@pytest.mark.parametrize("name", ["sft-padding-free", "qwen2-vl", "masked-lm"])
def test_under_a_memory_limit(trained, stock, name):
    build = BUILDERS[name]
    (ours,) = trained(build, memory_limit=half_of_the_memory(trained, build))
    assert_as_stock([ours], stock(build))
    assert 1 <= ours.settled_batch_size < BATCH_SIZE
    assert ours.oom_count > 0


def assert_same_metrics_or_marked(ours, stock):
    """Checks the metrics that a Trainer logs by itself."""
    names = {name for entry in stock.state.log_history for name in entry}
    for name in names - {"total_flos"}:
        is_timed = name.endswith(("_runtime", "_per_second", "_time"))
        if not is_timed and name.removeprefix("eval_") not in ours.split_dependent_metrics:
            assert logged(ours, name) == pytest.approx(logged(stock, name), rel=1e-4, abs=1e-5), name
    assert not {"loss", "num_tokens"} & ours.split_dependent_metrics
    assert {"num_tokens", "eval_mean_token_accuracy"} <= names


@pytest.mark.parametrize("is_limited", [False, True], ids=["ample", "limited"])
def test_dpo_counts_and_splits_pairs(trained, stock, is_limited):
    limit = half_of_the_memory(trained, partial(dpo, count=16), batch_size=16) if is_limited else None
    (ours,) = trained(DPO_IN_FULL, batch_size=16, memory_limit=limit)
    expected = stock(DPO_IN_FULL, batch_size=16)
    assert_as_stock([ours], expected, examples=128)
    assert ours.settled_batch_size in (range(1, 16) if is_limited else [16])
    assert_same_metrics_or_marked(ours, expected)


@pytest.mark.parametrize(("workers", "is_limited"), [(1, False), (1, True), (2, False)])
def test_sfts_own_metrics_are_stocks_or_marked(trained, stock, workers, is_limited):
    build = BUILDERS["sft"]
    limit = half_of_the_memory(trained, build) if is_limited else None
    for ours in trained(build, workers, memory_limit=limit):
        assert_same_metrics_or_marked(ours, stock(build))
        assert (ours.settled_batch_size < BATCH_SIZE // workers) == is_limited


def test_a_whole_batch_has_stocks_specaugment_and_layer_drop(trained, stock):
    assert_as_stock(trained(AUGMENTED_SPEECH), stock(AUGMENTED_SPEECH))


@pytest.mark.parametrize(("workers", "most"), [(1, 3), (2, None)])
def test_specaugment_and_layer_drop_in_micro_batches(trained, stock, workers, most):
    """Each pass draws its own masks and layers, as it does for dropout, so the weights cannot be stock's.

    The cases without these draws hold the weights. Here the check must see through the draws, and the
    evaluation, which has none, must be stock's for the same weights.
    """
    outcomes = trained(AUGMENTED_SPEECH, workers, max_micro_batch=most)
    (expected,) = trained(AUGMENTED_SPEECH, is_stock=True, weights=outcomes[0].model)
    for ours in outcomes:
        assert ours.exactness == "exact"
        assert ours.settled_batch_size == (most or BATCH_SIZE // workers)
        assert sum(ours.batches) == EPOCHS * TRAINING_EXAMPLES
        assert logged(ours, "loss") == pytest.approx(logged(stock(AUGMENTED_SPEECH), "loss"), rel=0.1)
        assert weight_gap(outcomes[0], ours) == 0
        assert_same_evaluation(ours, expected)


def test_grpo_trains_whole_as_stock_does(trained, stock):
    (ours,), expected = trained(grpo, batch_size=9, steps=2), stock(grpo, batch_size=9, steps=2)
    assert min(logged(expected, "grad_norm")) > 0.01
    assert (ours.exactness, weight_gap(expected, ours)) == ("unsplittable", 0)
    assert logged(ours, "num_tokens") == logged(expected, "num_tokens")


@pytest.mark.parametrize(("build", "cause"), [(kto, "KL"), (partial(dpo, loss_type=["aot"]), "AOT")])
def test_a_coupling_that_the_first_weights_hide_is_refused(trained, build, cause):
    with pytest.raises(CannotSplit, match=cause):
        trained(build, max_micro_batch=3)
