from pathlib import Path

import pytest

from tests.trials.batching.support import (
    OomInjector,
    build_model,
    logged,
    make_rows,
    make_trainer,
    once,
    over,
    weight_gap,
)
from trials.batching import AutoBatchTrainer

SAVING = {"save_strategy": "steps", "save_steps": 1}


class Recording(AutoBatchTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.examples.append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, num_items_in_batch)


class FollowingStock(Recording):
    follows_stock = True


def run(folder, most, checkpoint=None, dropout=0.0, cls=Recording, **args):
    model, validation = build_model("bert", dropout), make_rows("bert", 9, 1)
    trainer = make_trainer(folder, cls=cls, model=model, args=SAVING | args, eval_dataset=validation)
    trainer.examples = []
    OomInjector(trainer, over(most))
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return trainer


unbroken_run = once(run)


def test_settled_at_2_from_8_it_resumes_at_2_with_the_same_examples(tmp_path):
    args = {"per_device_train_batch_size": 8, "max_steps": 12}  # into the second epoch
    unbroken = run(tmp_path, 2, **args)
    resumed = run(tmp_path / "again", 2, tmp_path / "checkpoint-4", **args)
    assert logged(resumed, "settled_batch_size")[:12] == [2] * 12
    assert resumed.examples == unbroken.examples[4:]
    assert weight_gap(unbroken, resumed) == 0


def test_saved_with_little_memory_it_resumes_with_more(tmp_path):
    unbroken = run(tmp_path, 2)
    resumed = run(tmp_path / "again", 16, tmp_path / "checkpoint-6")
    assert (unbroken.settled_batch_size, resumed.settled_batch_size) == (2, 16)
    assert (resumed.state.global_step, resumed.examples) == (10, unbroken.examples[6:])
    assert weight_gap(unbroken, resumed) < 1e-5


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("workers", "others"),
    [
        (0, {}),
        (1, {}),
        (1, {"cls": FollowingStock}),
        (1, {"cls": FollowingStock, "dataloader_persistent_workers": True}),
    ],
    ids=["no workers", "workers", "stock's workers", "stock's persistent workers"],
)
@pytest.mark.parametrize("step", [3, 5], ids=["mid-epoch", "between epochs"])
def test_a_split_run_with_dropout_resumes_bit_for_bit(tmp_path, step, workers, others):
    args = {"dropout": 0.3, "optim": "adamw_torch", "learning_rate": 1e-2, "dataloader_num_workers": workers}
    args |= {"eval_strategy": "steps", "eval_steps": 2} | others
    unbroken = unbroken_run(tmp_path, 5, **args)
    resumed = run(tmp_path / "again", 5, Path(unbroken.args.output_dir, f"checkpoint-{step}"), **args)
    assert (resumed.settled_batch_size, len(resumed.examples)) == (5, 10 - step)
    assert weight_gap(unbroken, resumed) == 0
