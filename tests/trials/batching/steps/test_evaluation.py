import numpy
import pytest
import torch
from sklearn.metrics import f1_score
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from tests.trials.batching.losses import mixed
from tests.trials.batching.support import (
    OomInjector,
    build_model,
    collate,
    make_rows,
    make_trainer,
    over,
)
from trials.batching import BatchCollapsed, CannotSplit


def test_only_the_evaluation_size_drops(tmp_path):
    args = {"per_device_train_batch_size": 32, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6}
    trainer = make_trainer(tmp_path, args=args, eval_dataset=make_rows("bert", 40, 1), min_batch_size=16)
    training = OomInjector(trainer, over(32))
    OomInjector(trainer, over(4), "evaluation")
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
    OomInjector(trainer, over(most), "evaluation")
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["bert", "bert-tokens"])
def test_predictions_keep_their_order_and_shape(tmp_path, kind):
    rows = make_rows(kind, 37, 1)
    trainer = make_trainer(tmp_path, kind)
    trainer.train()
    expected = make_trainer(tmp_path, kind, Trainer, model=trainer.model).predict(rows)
    OomInjector(trainer, over(3), "evaluation")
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
    limited, limited_score = evaluate(2000, memory_limit="2MB")
    assert many.peak_memory_mb < 1.05 * few.peak_memory_mb
    assert limited.oom_count > 0
    assert limited_score == score == evaluate(2000, Trainer)[1] > 0


def test_a_row_that_cannot_be_evaluated_alone_collapses(tmp_path):
    trainer = make_trainer(tmp_path)
    OomInjector(trainer, over(0), "evaluation")
    with pytest.raises(BatchCollapsed, match=r"does not fit even alone \(in evaluation"):
        trainer.evaluate(make_rows("bert", 5))


class ByExample(Trainer):
    """Takes each example's mean first, as CTC does."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = self.reduce(outputs.logits.transpose(1, 2), labels)
        return (loss, outputs) if return_outputs else loss

    def reduce(self, logits, labels):
        losses = cross_entropy(logits, labels, reduction="none")
        return (losses.sum(1) / (labels != -100).sum(1).clamp(min=1)).mean()


class ByClass(ByExample):
    def reduce(self, logits, labels):
        return cross_entropy(logits, labels, weight=torch.tensor([1.0, 5.0, 9.0]))


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(("cls", "size"), [(ByExample, 1), (ByClass, 4)])
def test_a_loss_that_is_no_mean_over_tokens_is_stocks(tmp_path, cls, size, is_trained):
    rows = make_rows("bert-tokens", 9, 1)
    options = {"model": build_model("bert-tokens", initializer_range=0.5)}
    options["args"] = {"per_device_eval_batch_size": size, "max_steps": 1}
    trainer = make_trainer(tmp_path, "bert-tokens", mixed(cls), **options)
    if is_trained:
        trainer.train()
    expected = make_trainer(tmp_path, "bert-tokens", cls, **options).evaluate(rows[:1] + rows)["eval_loss"]
    assert trainer.evaluate(rows[:1] + rows)["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_single_examples_still_give_the_mean_over_all_tokens(tmp_path):
    rows = make_rows("t5", 9, 1)
    trainer = make_trainer(tmp_path, "t5", args={"per_device_eval_batch_size": 1})
    expected = trainer.model.eval()(**collate(rows)).loss.item()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, abs=1e-5)


class OwnStep:
    def prediction_step(self, model, inputs, *args, **kwargs):
        outputs = model(**inputs)
        return outputs.loss.detach(), outputs.logits.detach(), inputs["labels"]


class ChangedStep:
    def prediction_step(self, *args, **kwargs):
        loss, logits, labels = super().prediction_step(*args, **kwargs)
        return loss * 2, logits.softmax(-1), labels


class InBits(Trainer):
    def evaluation_loop(self, dataloader, *args, **kwargs):
        assert isinstance(dataloader, DataLoader)
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        output.metrics["test_loss"] /= numpy.log(2)
        return output


@pytest.mark.parametrize(
    ("ahead", "behind"), [((OwnStep,), Trainer), ((ChangedStep,), Trainer), ((), InBits)]
)
def test_what_a_subclass_makes_of_the_outputs_is_kept(tmp_path, ahead, behind):
    options = {"preprocess_logits_for_metrics": lambda logits, _: logits[:, 0]}
    stock, ours = (
        make_trainer(tmp_path, cls=type("Mine", (*ahead, base), {}), **options).predict(make_rows("bert", 19))
        for base in (behind, mixed(behind))
    )
    assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"])
    numpy.testing.assert_array_equal(ours.predictions, stock.predictions)


def test_a_stream_gives_one_loss_for_each_example(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(make_rows("bert", 19))

    options = {
        "args": {"include_for_metrics": ["loss"]},
        "compute_metrics": lambda got: {"n": len(got.losses)},
    }
    assert make_trainer(tmp_path, **options).evaluate(Stream())["eval_n"] == 19


class Preparing(Trainer):
    def _prepare_inputs(self, inputs):
        return super()._prepare_inputs(inputs) | {"labels": (inputs["labels"] + 1) % 3}


@pytest.mark.parametrize("by_batch", [False, True])
def test_a_trainer_prepares_its_inputs_once(tmp_path, by_batch):
    options = {"args": {"batch_eval_metrics": by_batch}}
    stock = make_trainer(tmp_path, cls=Preparing, **options).predict(make_rows("bert", 9))
    ours = make_trainer(tmp_path, cls=mixed(Preparing), max_micro_batch=3, **options).predict(
        make_rows("bert", 9)
    )
    numpy.testing.assert_array_equal(ours.label_ids, stock.label_ids)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_generated_tokens_and_their_labels_are_stocks(tmp_path, kind):
    """A decoder goes on from its padding, and Seq2SeqTrainer pads labels further with the pad token."""
    args = {"arguments_class": Seq2SeqTrainingArguments, "predict_with_generate": True}
    args["generation_max_length"] = 16
    rows = make_rows(kind, 5, 1)
    stock = make_trainer(tmp_path, kind, Seq2SeqTrainer, args=args).predict(rows)
    ours = make_trainer(tmp_path, kind, mixed(Seq2SeqTrainer), args=args, max_micro_batch=3).predict(rows)
    numpy.testing.assert_array_equal(ours.predictions, stock.predictions)
    numpy.testing.assert_array_equal(ours.label_ids, stock.label_ids)


def test_integer_predictions_that_depend_on_the_batch_are_refused(tmp_path):
    def rank_in_batch(logits, labels):
        return logits[:, 0].argsort().argsort()

    trainer = make_trainer(tmp_path, preprocess_logits_for_metrics=rank_in_batch, max_micro_batch=3)
    with pytest.raises(CannotSplit, match="predictions change"):
        trainer.predict(make_rows("bert", 9))


def test_a_number_for_the_whole_batch_stays_one_number(tmp_path):
    options = {"preprocess_logits_for_metrics": lambda logits, _: (logits.sum(), logits.mean())}
    stock = make_trainer(tmp_path, cls=Trainer, **options).predict(make_rows("bert", 32))
    ours = make_trainer(tmp_path, max_micro_batch=5, **options).predict(make_rows("bert", 32))
    numpy.testing.assert_allclose(ours.predictions, stock.predictions, atol=1e-5)
