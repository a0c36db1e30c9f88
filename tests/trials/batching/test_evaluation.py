import multiprocessing

import numpy
import psutil
import pytest
import torch
from sklearn.metrics import f1_score
from transformers import Trainer, TrainerCallback

from tests.trials.batching.support import (
    Squeeze,
    build_model,
    collate,
    first_times,
    make_rows,
    make_trainer,
    over,
)
from trials.batching import BatchCollapsed


def test_only_the_evaluation_size_drops(tmp_path):
    args = {"per_device_train_batch_size": 32, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    trainer = make_trainer(tmp_path, args=args, eval_dataset=make_rows("bert", 40, 1), min_batch_size=16)
    training = Squeeze(trainer, over(32))
    Squeeze(trainer, over(4), "evaluation")
    trainer.train()
    assert (trainer.settled_batch_size, trainer.settled_eval_batch_size <= 4) == (32, True)
    assert [rows for rows, _ in training.tried[-7:]] == [32, 32, 32, 7, 32, 32, 7]  # a probe, then six steps


@pytest.mark.parametrize("most", [100, 5, 1])
@pytest.mark.parametrize("kind", ["bert", "bert-tokens", "gpt2", "llama", "t5"])
def test_loss_is_the_total_over_all_items_by_their_count(tmp_path, kind, most):
    rows = make_rows(kind, 37, 1)
    trainer = make_trainer(tmp_path, kind, args={"max_steps": 1})
    trainer.train()
    with torch.no_grad():
        expected = trainer.model.eval()(**collate(rows)).loss.item()
    Squeeze(trainer, over(most), "evaluation")
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["bert", "bert-tokens"])
def test_predictions_keep_their_order_and_shape(tmp_path, kind):
    rows = make_rows(kind, 37, 1)
    trainer = make_trainer(tmp_path, kind)
    trainer.train()
    expected = make_trainer(tmp_path, kind, Trainer, model=trainer.model).predict(rows)
    Squeeze(trainer, over(3), "evaluation")
    got = trainer.predict(rows)
    labelled = expected.label_ids != -100
    assert got.predictions.shape == expected.predictions.shape
    numpy.testing.assert_array_equal(got.label_ids, expected.label_ids)
    numpy.testing.assert_allclose(got.predictions[labelled], expected.predictions[labelled], atol=1e-5)


def test_memory_stays_flat_over_a_larger_set_with_a_wide_vocabulary(tmp_path):
    def f1(prediction):
        labelled = prediction.label_ids != -100
        return {
            "f1": f1_score(prediction.label_ids[labelled], prediction.predictions[labelled], average="macro")
        }

    def evaluate(count, cls=None, **parts):
        parts |= {"compute_metrics": f1, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
        model = build_model("bert-tokens", num_labels=3000)
        model.classifier.bias.data[:3] += 0.3  # so that some predictions are right
        trainer = make_trainer(tmp_path, model=model, **parts, **({"cls": cls} if cls else {}))
        return trainer, trainer.evaluate(make_rows("bert-tokens", count, 1))["eval_f1"]

    few, _ = evaluate(100, memory_limit="1GB")
    many, score = evaluate(2000, memory_limit="1GB")
    squeezed, squeezed_score = evaluate(2000, memory_limit="2MB")
    assert many.peak_memory_mb < 1.05 * few.peak_memory_mb
    assert squeezed.oom_count > 0
    assert squeezed_score == score == evaluate(2000, Trainer)[1] > 0


def test_a_row_that_cannot_be_evaluated_alone_collapses(tmp_path):
    trainer = make_trainer(tmp_path)
    Squeeze(trainer, over(0), "evaluation")
    with pytest.raises(BatchCollapsed, match=r"does not fit even alone \(in evaluation"):
        trainer.evaluate(make_rows("bert", 5))


def workers():
    return {child.pid for child in multiprocessing.active_children()}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_start_once_and_end_with_training(tmp_path):
    seen = []

    class Census(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            seen.append((workers(), psutil.Process().num_fds()))

    before = workers()
    trainer = make_trainer(
        tmp_path,
        args={"dataloader_num_workers": 1, "eval_strategy": "steps", "eval_steps": 1},
        eval_dataset={"a": make_rows("bert", 9, 1), "b": make_rows("bert", 9, 2)},
        callbacks=[Census()],
    )
    Squeeze(trainer, first_times(1), from_step=3)
    Squeeze(trainer, first_times(1), "evaluation", from_step=6)
    trainer.train()
    assert trainer.oom_count == 2
    assert len(seen[1][0] - before) == 3
    assert all(pids == seen[1][0] for pids, _ in seen[1:])
    # Each prefetched tensor holds a descriptor, so compare the same step of two epochs.
    assert seen[9][1] <= seen[4][1]
    assert workers() == before


def test_persistent_workers_score_the_set_that_was_asked_for(tmp_path):
    sets = [make_rows("bert", 9, seed) for seed in range(7)]
    expected = [make_trainer(tmp_path).evaluate(rows)["eval_loss"] for rows in sets]
    before = workers()
    trainer = make_trainer(tmp_path, args={"dataloader_num_workers": 1}, eval_dataset=sets[0])
    assert [trainer.evaluate(rows)["eval_loss"] for rows in sets] == expected
    assert len(workers() - before) == 5
    trainer.end()
    assert workers() == before


def test_workers_end_with_a_collapse(tmp_path):
    before = workers()
    trainer = make_trainer(tmp_path, args={"dataloader_num_workers": 1}, min_batch_size=8)
    Squeeze(trainer, over(2))
    with pytest.raises(BatchCollapsed):
        trainer.train()
    assert workers() == before
