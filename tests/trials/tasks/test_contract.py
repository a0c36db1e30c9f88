"""What every built-in task must do, with and without LoRA."""

import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
from torch.nn import functional

from tests.trials.tasks.support import make_rows, make_trainer, scores, weights
from trials import records
from trials.tasks import TASK_NAMES, find_task
from trials.tasks.base import REFERENCE
from trials.training import jobs
from trials.training.setup.components import built_in_components

LORA = "model.lora={rank: 2, alpha: 8}"
PIPELINES = {
    "text-classification": "text-classification",
    "text-regression": "text-classification",
    "token-classification": "token-classification",
    "causal-lm": "text-generation",
    "dual-encoder": "feature-extraction",
}
every_task = pytest.mark.parametrize("task", TASK_NAMES)
with_and_without_lora = pytest.mark.parametrize("lora", [[], [LORA]], ids=["whole", "lora"])


class PlainContrastiveTrainer(transformers.Trainer):
    """The dual encoder's loss as a script would write it."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        means, repeats = [], False
        for side in ("text", "text_pair"):
            mask, keys = inputs[f"{side}_attention_mask"], inputs[f"{side}_key"]
            states = model(input_ids=inputs[f"{side}_input_ids"], attention_mask=mask).last_hidden_state
            means.append((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
            repeats |= keys[:, None] == keys
        eye = torch.eye(len(mask))
        logits = 20 * (functional.cosine_similarity(means[0][:, None], means[1], dim=-1) - 0.3 * eye)
        logits = logits.masked_fill(repeats & (eye == 0), -1e4)
        return (functional.cross_entropy(logits, eye) + functional.cross_entropy(logits.T, eye)) / 2


def stock_trainer(spec, args):
    given = built_in_components(spec, for_test=False).keywords
    rows = given["train_dataset"]
    return (PlainContrastiveTrainer if spec.task == "dual-encoder" else transformers.Trainer)(
        model=given["model"],
        args=args,
        data_collator=given["data_collator"],
        train_dataset=rows.remove_columns([REFERENCE] if REFERENCE in rows.column_names else []),
    )


def run(job, spec):
    sent = []
    ended = job(spec, sent.append)
    assert ended == records.Ended("completed")
    return sent


@every_task
@with_and_without_lora
def test_memory_changes_neither_the_weights_nor_the_scores(spec_for, task, lora):
    spec = spec_for(task, *lora)
    ample, squeezed = make_trainer(spec), make_trainer(spec, max_rows=5)
    stock = stock_trainer(spec, ample.args)
    untrained = weights(stock.model)
    for trainer in (stock, ample, squeezed):
        trainer.train()

    assert (weights(stock.model) - untrained).abs().max() > 1e-3
    assert (ample.settled_batch_size, squeezed.settled_batch_size) == (16, 5)
    for trainer in (ample, squeezed):
        assert (trainer.state.global_step, trainer.exactness) == (10, "exact")
        assert (weights(trainer.model) - weights(stock.model)).abs().max() < 1e-5
    assert scores(squeezed, task) == pytest.approx(scores(ample, task), rel=1e-5, abs=1e-6)
    assert squeezed.settled_eval_batch_size <= 5 < ample.settled_eval_batch_size


@with_and_without_lora
def test_the_cached_gradient_is_the_full_batchs(spec_for, lora):
    plain_step = ["training.max_steps=1", "training.learning_rate=1", "training.max_grad_norm=0"]
    spec = spec_for("dual-encoder", *lora, *plain_step, "training.batch_size=32")
    cached = make_trainer(spec, max_rows=4)
    stock = stock_trainer(spec, cached.args)
    before = weights(stock.model)
    cached.train()
    stock.train()

    gradient, cached_gradient = before - weights(stock.model), before - weights(cached.model)
    assert cached.settled_batch_size == 4
    assert (cached_gradient - gradient).norm() < 1e-5 * gradient.norm()


@every_task
@with_and_without_lora
def test_the_saved_folder_loads_as_a_plain_model_and_reproduces_the_scores(spec_for, task, lora):
    spec = spec_for(task, *lora)
    progress = [record for record in run(jobs.train, spec) if isinstance(record, records.Progress)]
    (validated,) = [record.metrics for record in progress if "eval_loss" in record.metrics]
    (tested,) = run(jobs.test, spec)

    expected = {name: validated[f"eval_{name}"] for name in find_task(task).metrics}
    assert tested.metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert not list(spec.model_dir.glob("adapter*"))
    architecture = json.loads((spec.model_dir / "config.json").read_text())["architectures"][0]
    model, loading = getattr(transformers, architecture).from_pretrained(
        spec.model_dir, output_loading_info=True
    )
    assert not any(loading.values())
    if spec.splits.labels:
        assert list(model.config.id2label.values()) == spec.splits.labels
    if task in PIPELINES:
        options = {"causal-lm": {"max_new_tokens": 2}, "token-classification": {"ignore_labels": []}}
        pipe = transformers.pipeline(PIPELINES[task], str(spec.model_dir))
        assert type(pipe.model) is type(model)
        assert pipe("w1 w2 w3 w10 w11s", **options.get(task, {}))


@every_task
def test_batches_of_nothing_but_empty_texts_are_safe(spec_for, task):
    """GPT-2 makes no token of an empty text, and such a batch has no label for a loss by token."""
    empty, *others = make_rows(task, 3, 0)
    rows = [empty] * 9 + others
    kind = "t5" if task == "seq2seq" else "gpt2"
    spec = spec_for(
        task, "training.batch_size=1", "training.max_steps=11", kind=kind, train=rows, validation=rows
    )
    progress = [record for record in run(jobs.train, spec) if isinstance(record, records.Progress)]

    assert progress[-1].optimizer_steps == 11
    assert all(math.isfinite(value) for record in progress for value in record.metrics.values())


def test_a_trial_without_a_test_split_has_no_test_metrics(spec_for):
    spec = spec_for("text-classification", "training.max_steps=1", "data.files.test=null")
    assert "test" not in spec.splits.rows
    run(jobs.train, spec)
    assert run(jobs.test, spec) == []


def test_the_tasks_import_nothing_heavy():
    script = (
        "import sys, trials.tasks as tasks\n"
        "assert all('loss' in tasks.find_task(name).metrics for name in tasks.TASK_NAMES)\n"
        "print(sorted({'torch', 'sklearn', 'sacrebleu', 'peft', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
