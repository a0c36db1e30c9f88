"""What every registered task must do. Its rows and its tiny model follow from its roles and auto class."""

import ast
import copy
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pandas
import pytest
import torch
import transformers
from torch.nn import functional

import orchestrator
import trials
from orchestrator.preflight.checks import check_model
from orchestrator.retraining.scoring import scoring_params
from orchestrator.tracking.models.packaging import package, smoke_test
from tests.trials.inference.support import assert_same
from tests.trials.tasks.support import (
    LORA,
    MODEL_OF,
    make_rows,
    make_trainer,
    run,
    scores,
    scoring_spec,
    weights,
)
from trials import records
from trials.prediction.model_info import InferenceOptions, inference_options
from trials.prediction.predictor import Predictor
from trials.scoring.per_example import per_example_stats
from trials.tasks import TASK_NAMES, find_task
from trials.tasks.base import Task
from trials.tasks.metrics.base import REFERENCE
from trials.training import jobs
from trials.training.setup.components import built_in_components

PIPELINES = {
    "text-classification": "text-classification",
    "text-regression": "text-classification",
    "multi-label-classification": "text-classification",
    "token-classification": "token-classification",
    "causal-lm": "text-generation",
    "chat": "text-generation",
    "preference": "text-generation",
    "dual-encoder": "feature-extraction",
}
every_task = pytest.mark.parametrize("task", TASK_NAMES)
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])


class PlainContrastiveTrainer(transformers.Trainer):
    """Computes the dual encoder's loss as a script would write it."""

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


class PlainPreferenceTrainer(transformers.Trainer):
    """Computes DPO's loss from whole logits, with a frozen copy as the reference."""

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.reference, self.model_accepts_loss_kwargs = (
            copy.deepcopy(self.model).requires_grad_(False),
            False,
        )

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        def margins(each):
            logits = each(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            tokens = logits[:, :-1].log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0]
            return torch.sub(*(tokens * inputs["completion_mask"][:, 1:]).sum(1).chunk(2))

        return -functional.logsigmoid(0.1 * (margins(model) - margins(self.reference))).mean()


def stock_trainer(spec, args):
    given = built_in_components(spec, for_test=False).keywords
    rows = given["train_dataset"]
    plain = {"dual-encoder": PlainContrastiveTrainer, "preference": PlainPreferenceTrainer}
    return plain.get(spec.task, transformers.Trainer)(
        model=given["model"],
        args=args,
        data_collator=given["data_collator"],
        train_dataset=rows.remove_columns([REFERENCE] if REFERENCE in rows.column_names else []),
    )


@every_task
def test_it_declares_the_whole_interface(trained, task):
    declared, settings = find_task(task), trained(task).spec.settings
    assert "loss" in declared.metrics and declared.head.result_names and declared.peft_task
    assert {metric.goal for metric in declared.metrics.values()} <= {"maximize", "minimize"}
    # A conversation's prompt is its turns before the answer.
    own = {(role.name, role.kind.replace("conversation", "prompt")) for role in declared.roles}
    own |= {("messages", kind) for _, kind in own if kind == "prompt"}
    assert {(role.name, role.kind) for role in declared.head.roles} <= own
    assert all(each.annotation or type(settings[each.key]) is type(each.default) for each in declared.options)
    assert declared.ignored_arguments.keys() <= transformers.TrainingArguments.__dataclass_fields__.keys()
    assert check_model(task, settings)


@every_task
@with_and_without_lora
def test_memory_changes_neither_the_weights_nor_the_scores(trained, task, lora):
    trial = trained(task, lora)
    ample, squeezed = trial.trainer, make_trainer(trial.spec, max_rows=5)
    stock = stock_trainer(trial.spec, squeezed.args)
    untrained = weights(stock.model)
    for trainer in (stock, squeezed):
        trainer.train()

    assert (weights(stock.model) - untrained).abs().max() > 1e-3
    assert (ample.settled_batch_size, squeezed.settled_batch_size) == (16, 5)
    for trainer in (ample, squeezed):
        assert (trainer.state.global_step, trainer.exactness) == (10, "exact")
        assert (weights(trainer.model) - weights(stock.model)).abs().max() < 1e-5
    assert scores(squeezed, task) == pytest.approx(trial.validated, rel=1e-5, abs=1e-6)
    assert squeezed.settled_eval_batch_size <= 5 < ample.settled_eval_batch_size


@with_and_without_lora
def test_the_cached_gradient_is_the_full_batchs(spec_for, lora):
    plain_step = ["training.max_steps=1", "training.learning_rate=1", "training.max_grad_norm=0"]
    spec = spec_for("dual-encoder", *[LORA] * lora, *plain_step, "training.batch_size=32")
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
def test_the_saved_folder_loads_as_a_plain_model_and_reproduces_the_scores(trained, task, lora):
    trial = trained(task, lora)
    spec = trial.spec
    assert trial.validated.keys() == find_task(task).metrics.keys()
    assert trial.tested == pytest.approx(trial.validated, rel=1e-4, abs=1e-6)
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
def test_retrain_scores_every_metric_as_the_sweep_does(trained, task):
    trial = trained(task)
    params = scoring_params(task, {"winner": trial.spec.model_dir})["winner"]
    assert params.pop("model.name") == str(trial.spec.model_dir)
    assert params == {key: trial.spec.settings[key] for key in params}
    for name, metric in find_task(task).metrics.items():
        statistics = per_example_stats(scoring_spec(trial.spec, name))
        assert len(statistics) == trial.spec.splits.rows["test"]
        assert metric.score(statistics) == pytest.approx(trial.tested[name], rel=1e-4), name
        resamples = numpy.random.default_rng(0).integers(len(statistics), size=(10, len(statistics)))
        assert all(math.isfinite(metric.score(statistics[rows])) for rows in resamples)


@every_task
def test_a_result_does_not_depend_on_the_neighbouring_rows(trained, task):
    head, rows = find_task(task).head, make_rows(task, 12, 2)
    options = InferenceOptions(max_new_tokens=4, num_beams=2) if head.generates else None
    predictor = Predictor(trained(task).spec.model_dir, options)
    together = list(predictor.predict(iter(rows)))
    assert max(predictor.rows_by_micro_batch_size) > 1
    assert {tuple(result) for result in together} == {head.result_names}
    assert_same(together, [next(predictor.predict([row])) for row in rows])


@every_task
def test_a_checkpoint_without_its_record_is_recognised(trained, task, tmp_path):
    """A task that recognises no checkpoint, as by default, is found by the record that its winners carry."""
    folder = trained(task).spec.model_dir
    assert inference_options(folder, InferenceOptions()).task == task
    if find_task(task).recognises.__func__ is not Task.recognises.__func__:
        shutil.copy(folder / "config.json", tmp_path)
        # Unless asked for every label, `predict` gives a foreign multi-label checkpoint's likeliest one.
        expected = "text-classification" if task == "multi-label-classification" else task
        assert inference_options(tmp_path, InferenceOptions()).task == expected


@every_task
def test_mlflow_loads_it_and_answers_texts_and_data_frames(trained, task, tmp_path):
    import mlflow.pyfunc

    package(trained(task).spec.model_dir, tmp_path / "packaged")
    smoke_test(tmp_path / "packaged")
    model, texts = mlflow.pyfunc.load_model(str(tmp_path / "packaged")), ["w1 w2 w3s", "w4"]
    roles = [role for role in find_task(task).head.roles if role.required]
    columns = {
        role.name: [text.split() for text in texts] if role.kind == "words" else texts for role in roles
    }
    examples = texts if len(roles) == 1 else [[text] * len(roles) for text in texts]
    answer = model.predict(examples)
    assert len(answer) == 2 and "error" not in answer
    for given in (pandas.DataFrame(columns | {"id": [7, 8]}), columns, numpy.array(examples)):
        assert model.predict(given).equals(answer)
    json.dumps(answer.to_dict("records"), allow_nan=False)


@every_task
def test_batches_of_nothing_but_empty_texts_are_safe(spec_for, task):
    """GPT-2 makes no token of an empty text, and such a batch has no label for a loss by token."""
    empty, *others = make_rows(task, 3, 0)
    rows = [empty] * 9 + others
    kind = "t5" if MODEL_OF[task] == "t5" else "gpt2"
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
        "assert all(map(tasks.find_task, tasks.TASK_NAMES))\n"
        "heavy = {'torch', 'transformers', 'sklearn', 'sacrebleu', 'peft', 'pandas'}\n"
        "print(sorted(heavy & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_no_source_outside_the_tasks_names_one():
    """It looks for a task's name in any string but a docstring, and for an import of a task's module."""
    names = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, TASK_NAMES))})(?![\w-])")
    modules, found = {find_task(task).__module__ for task in TASK_NAMES}, []
    roots = [Path(package.__file__).parent for package in (orchestrator, trials)]
    for path in (path for root in roots for path in root.rglob("*.py")):
        if path.is_relative_to(roots[1] / "tasks"):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            is_named = (
                isinstance(node, ast.Constant) and node not in docstrings and names.search(str(node.value))
            )
            if is_named or (isinstance(node, ast.ImportFrom) and node.module in modules):
                found.append(f"{path}:{node.lineno}")
    assert not found
