"""Counts the calls that would wait for a GPU, in a trial with its real callbacks and in a stock Trainer."""

import math
from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.trials.tasks import support as built_in
from tests.trials.training.stand_in_device import DEVICE, StandInDevice
from tests.trials.training.support import SGD, OwnLoss, Pairs, collate, gap, parts, run
from trials.batching import transfers
from trials.batching.microbatch.batch import Batch
from trials.spec import MemorySpec
from trials.tasks import TASK_NAMES
from trials.training.callbacks.divergence import MAX_UNREAD_LOSSES
from trials.training.setup.components import built_in_components

# The first steps hold the checks and the probes. The counted ones include one that is logged.
FIRST, BATCH, MICRO_BATCH = 2, 8, 4
# Clipping asks C++ for the gradients' device, which the stand-in cannot answer. It is Trainer's own.
TRAINING = {"max_steps": 6, "logging_steps": 4, "max_grad_norm": 0}


class Counts(TrainerCallback):
    """Counts the waits from one step's end to a later one's, and in the last evaluation batch's examples."""

    def __init__(self, device, passes):
        self._device, self._passes = device, passes
        self._steps, self._batches = [], []

    def on_step_end(self, *_, **__):
        self._steps.append(self._device.waits.copy())

    def on_prediction_step(self, *_, **__):
        self._batches.append(self._device.waits.copy())

    @property
    def training(self):
        return self._steps[-1] - self._steps[FIRST - 1]

    @property
    def evaluation(self):
        return self._batches[-1] - self._batches[-1 - self._passes]


@pytest.fixture
def on_device(monkeypatch):
    """Returns a function that runs work with all its Trainers on the stand-in, and returns their counts."""

    def on_device(work, evaluation_batch=BATCH):
        device, construct, set_up = StandInDevice(), Trainer.__init__, TrainingArguments.device.fget
        counts = Counts(device, BATCH // evaluation_batch)

        def constructed(trainer, *args, **kwargs):
            construct(trainer, *args, **kwargs)
            device.hold([*trainer.model.parameters(), *trainer.model.buffers()])
            trainer.args.per_device_eval_batch_size = evaluation_batch
            trainer.add_callback(counts)

        with monkeypatch.context() as patch, device:
            patch.setattr(TrainingArguments, "device", property(lambda args: set_up(args) and DEVICE))
            patch.setattr(Accelerator, "device", DEVICE)
            patch.setattr(Trainer, "__init__", constructed)
            counts.result = work()
        return counts

    return on_device


def train_stock(spec, passes):
    """The stock Trainer accumulates as many passes. Its filter for NaN, which waits twice a pass, is off."""
    components = built_in_components(spec, for_test=False)
    settings = TRAINING | {"logging_nan_inf_filter": False, "optim": "sgd"}
    settings |= {"per_device_train_batch_size": BATCH // passes, "gradient_accumulation_steps": passes}
    settings |= {"use_cpu": True, "save_strategy": "no"}
    args = components.arguments_class(spec.directory, **components.base_arguments | settings)
    trainer = components.trainer_class(args=args, **components.keywords)
    trainer.train()
    trainer.evaluate()


@pytest.mark.parametrize("passes", [1, BATCH // MICRO_BATCH], ids=["whole", "split"])
@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_trial_waits_no_more_often_than_a_stock_trainer(on_device, new_folder, base_model, task, passes):
    training = f"training.batch_size={BATCH}", *(f"training.{key}={each}" for key, each in TRAINING.items())
    if task == "chat":  # Its answers are made as `predict` makes them, which waits for each token.
        training = *training, "training.predict_with_generate=false"
    rows = {"train": built_in.make_rows(task, 64, 0), "validation": built_in.make_rows(task, 24, 1)}
    spec = built_in.make_spec(new_folder(), task, base_model(built_in.MODEL_OF[task]), *training, **rows)
    spec = replace(spec, memory=MemorySpec(max_micro_batch=BATCH // passes))
    ours, stock = on_device(lambda: run(spec)), on_device(lambda: train_stock(spec, passes), BATCH // passes)
    assert ours.result.last.was_split == (passes > 1)
    assert ours.training.total() <= stock.training.total()
    assert own(ours.training) == {}
    assert ours.evaluation.total() <= stock.evaluation.total()
    assert own(ours.evaluation) == {"a copy to the host": passes}


def own(waits):
    return {cause: count for (package, cause), count in waits.items() if package == "trials"}


def test_a_split_trial_has_the_results_that_it_has_without_a_device(on_device, trial):
    """BatchNorm's saved statistics and the evaluation's outputs are copies that did not wait."""

    def split_trial():
        memory = {"allow_inexact": True, "max_micro_batch": 4}
        return trial(lambda _: parts(Pairs(norm=torch.nn.BatchNorm1d)), SGD, memory=memory)

    counts, plain = on_device(split_trial, evaluation_batch=8), split_trial()
    assert gap(counts.result, plain) == 0
    assert counts.result.scores == plain.scores


def test_a_collator_may_fill_one_buffer_again(on_device, trial):
    buffer = torch.zeros(BATCH, dtype=torch.long)

    def reusing(rows):
        batch = collate(rows)
        return batch | {"labels": buffer[: len(rows)].copy_(batch["labels"])}

    class Checking(Trainer):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            seen.extend((transfers.host_copy(each["labels"]), each["labels"]) for each in batches)
            assert all(copy is not sent and copy.tolist() == sent.tolist() for copy, sent in seen)
            return batches, count

    seen = []
    on_device(lambda: trial(lambda _: parts(data_collator=reusing, trainer_class=Checking), SGD | TRAINING))
    assert len(seen) == TRAINING["max_steps"]


def test_a_loss_that_the_script_logs_itself_hides_no_divergence(on_device, trial):
    class Logging(OwnLoss):
        def loss_of(self, model, inputs, logits):
            self.log({"loss": 1.0, "learning_rate": 0.1})
            return super().loss_of(model, inputs, logits) + (math.nan if model.training else 0)

    ran = on_device(lambda: trial(lambda _: parts(trainer_class=Logging), TRAINING, "diverged")).result
    assert "the training loss was nan" in ran.ended.reason


def test_a_tensor_that_was_written_to_is_read_from_the_device():
    with StandInDevice() as device:
        collated = torch.tensor([[1, 1], [1, 0]])
        mask = collated.to(DEVICE, non_blocking=True)
        transfers.note_host_copy(mask, collated)
        assert Batch({"attention_mask": mask}).subset([1, 0], trim=False).lengths(trim=True) == [(1,), (2,)]
        assert not device.waits
        mask.fill_(1)
        assert Batch({"attention_mask": mask}).lengths(trim=True) == [(2,), (2,)]
        assert device.waits.total() == 1


@pytest.mark.parametrize(
    ("training", "fields", "last_step"),
    [
        ({"logging_steps": 5}, {}, 10),
        ({"logging_strategy": "no"}, {}, MAX_UNREAD_LOSSES),
        ({"logging_strategy": "no"}, {"stop_at": 7}, 7),
    ],
    ids=["when it is logged", "without logging", "before a checkpoint"],
)
def test_a_loss_that_is_read_late_blames_the_same_step(on_device, trial, training, fields, last_step):
    class Exploding(OwnLoss):
        def loss_of(self, model, inputs, logits):
            loss = super().loss_of(model, inputs, logits)
            return loss + math.nan if self.state.global_step in (0, 3, 4, 5) else loss

    training = training | {"max_steps": 99, "eval_strategy": "no"}
    build = lambda _: parts(trainer_class=Exploding)  # noqa: E731
    ran = on_device(lambda: trial(build, training, "diverged", **fields)).result
    assert "was nan for 3 steps in a row, up to step 6" in ran.ended.reason
    assert last_step - 1 <= ran.witness.steps <= last_step
    assert not any(folder.exists() for folder in ran.spec.checkpoint_dirs)
