import os
import runpy
import sys
from pathlib import Path

import pytest
from transformers import Trainer

from tests.trials.training.script.support import ARGUMENTS, TRAINER, make_spec, run, source
from tests.trials.training.support import flat
from trials import records
from trials.training import jobs
from trials.training.smoke.job import smoke_test

SUBCLASS = """
class Mine(Trainer):
    def __init__(self, net):
        Trainer.__init__(self, net, TrainingArguments("out", **usual), None, train, valid)

    def train(self):
        tell("own train")
        return super().train()
trainer = Mine(model)
"""
OWN_ARGUMENTS = """
class Distilling(TrainingArguments):
    def __init__(self, alpha, **others):
        super().__init__(**others)
        self.alpha = alpha
args = Distilling(0.5, **usual)
"""


def plain_run(tmp_path, text):
    (tmp_path / "plain.py").write_text(text)
    return runpy.run_path(str(tmp_path / "plain.py"))


def checked(trial):
    done = run(trial.spec, job=jobs.test)
    return next((each.metrics for each in done.of(records.Tested)), {}), done


def test_a_split_trial_matches_the_plain_run_and_leaves_the_process_as_it_was(script, tmp_path):
    text = source(after='metrics = trainer.evaluate(test, metric_key_prefix="final")')
    before = sys.modules["__main__"], list(sys.argv), list(sys.path), dict(os.environ), Path.cwd()
    trial = script(text, env={"MAX_ROWS": 3})
    assert before == (sys.modules["__main__"], sys.argv, sys.path, dict(os.environ), Path.cwd())
    plain = plain_run(tmp_path, text)
    assert type(plain["trainer"]) is Trainer
    assert (trial.last.settled_batch_size, trial.last.exactness) == (3, "exact")
    assert trial.saved.tolist() == pytest.approx(flat(plain["model"].state_dict()).tolist(), abs=1e-6)
    assert checked(trial)[0] == {"loss": pytest.approx(plain["metrics"]["final_loss"], rel=1e-5)}


def test_a_subclass_that_makes_its_own_arguments(script, told):
    text = source(arguments="", trainer=SUBCLASS)
    trial = script(text, {"batch_size": 4})
    assert (trial.batch_sizes, trial.last.optimizer_steps, told()) == ([4], 8, [["own train"]])


def test_the_script_sees_the_configs_values_and_cannot_undo_them(script, told):
    changes = "\nargs.learning_rate = 9\nargs.set_training(seed=1, learning_rate=8, num_epochs=1)"
    after = "\ntell(args.learning_rate, args.seed, args.alpha, args.push_to_hub, args.report_to)"
    arguments = OWN_ARGUMENTS.replace("**usual", '**usual, push_to_hub=True, report_to="mlflow"')
    text = source(arguments=arguments + changes + after)
    trial = script(text, {"learning_rate": 0.01, "seed": 7, "alpha": 0.25})
    assert told() == [[0.01, 7, 0.25, False, []]]
    assert "training.learning_rate replaces the 9 that the script assigns" in trial.notices


DERIVING = """
class Deriving(TrainingArguments):
    def __post_init__(self):
        self.learning_rate, self.push_to_hub, self.run_name = 9, True, self.run_name.split()
        super().__post_init__()
args = Deriving("out", **usual)
tell(args.learning_rate, args.push_to_hub, args.run_name)
"""


def test_a_subclass_of_the_arguments_may_only_parse_the_configs_values(script, told):
    script(source(arguments=DERIVING), {"learning_rate": 0.01, "run_name": "a b"})
    assert told() == [[0.01, False, ["a", "b"]]]


WITH_MIXIN = """
from datasets.fingerprint import Hasher
from trials.batching import AutoBatchTrainer

class Mine(AutoBatchTrainer):
    def __init__(self, host):
        self.host = host
        Hasher.hash(self)  # So does `dataset.map(self.encode)`.
        super().__init__(model, args, None, train, valid, max_micro_batch=4)
trainer = Mine("localhost")
"""


def test_a_subclass_that_has_the_mixin_and_is_pickled(script):
    assert script(source(trainer=WITH_MIXIN), memory={"max_micro_batch": 2}).last.settled_batch_size == 2


@pytest.mark.parametrize("folder", ["'out'", "(temporary := tempfile.TemporaryDirectory()).name"])
def test_the_script_cannot_change_the_winner_through_its_best_checkpoint(script, told, folder):
    after = """
    import shutil
    best = trainer.state.best_model_checkpoint
    tell(json.load(open(f"{best}/score.json"))["metric"], os.path.islink(f"{best}/score.json"))
    open(f"{best}/model.safetensors", "w").close()
    shutil.rmtree(shutil.move(best, "best"))
    """
    trial = script(source("import tempfile", f"args = TrainingArguments({folder}, **usual)", after=after))
    before = trial.saved
    assert (checked(trial)[1].of(records.Caveat), told()) == ([], [["loss", folder == "'out'"]])
    assert trial.saved.equal(before)


def test_accumulation_is_folded(script):
    trial = script(source(arguments=f"{ARGUMENTS}\nargs.gradient_accumulation_steps = 2"))
    assert trial.batch_sizes == [16]
    assert "2 accumulation steps of 8 rows are folded into a batch size of 16" in trial.notices


@pytest.mark.parametrize(
    ("rate", "training", "used"),
    [
        ('float(os.environ["RATE"])', {}, 0.02),
        ("args.learning_rate", {"learning_rate": 0.03}, 0.03),
        ("0.5", {"learning_rate": 0.03}, 0.03),
    ],
)
def test_an_optimizer_of_the_scripts(script, rate, training, used):
    trainer = f"{TRAINER}\ntrainer.optimizer = torch.optim.SGD(model.parameters(), lr={rate})"
    trial = script(source(trainer=trainer), training | {"logging_steps": 1}, env={"RATE": 0.02})
    assert trial.series("learning_rate")[0] == used


SCHEDULE = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
trainer = Trainer(model, args, train_dataset=train, eval_dataset=valid, optimizers=(optimizer, schedule))
"""
THREAD = "import threading\nthread = threading.Thread(target=trainer.train)\nthread.start()\nthread.join()"
FIRE = """
__name__ = "fire.core"
def _CallAndUpdateTrace(remaining_args):
    trainer.train()
_CallAndUpdateTrace(list(sys.argv))
"""
SWALLOWED = "try:\n    argparse.ArgumentParser().parse_args()\nexcept BaseException:\n    pass"


@pytest.mark.parametrize(
    ("parts", "config", "message"),
    [
        ({"trainer": "", "train": ""}, {}, "train.py ended without building a Trainer"),
        ({"train": "sys.exit()"}, {}, "ended without calling train() on its Trainer"),
        ({"before": "sys.exit('no data')"}, {}, "the script called sys.exit('no data') (train.py:"),
        ({"before": "{}['key']"}, {}, "KeyError: 'key' (train.py:"),
        ({"trainer": "trainer = Trainer(model, args, None, train)"}, {}, "no eval_dataset"),
        ({"train": "trainer.train('out/checkpoint-5')"}, {}, "resumes from out/checkpoint-5"),
        ({"train": "Trainer.train(trainer)"}, {}, "calls super().train() outside"),
        ({"trainer": SUBCLASS.replace("return super().train()", "")}, {}, "does not call super().train()"),
        ({"train": "trainer.reporter = print; trainer.train()"}, {}, "sets its Trainer's reporter"),
        ({"before": "try: {}['key']\nexcept KeyError: sys.exit(1)"}, {}, "KeyError: 'key' (train.py:"),
        ({"before": "sys.exit(2)"}, {"args": {"rate": 1}}, "script.args: train.py exits as its parser"),
        ({"train": FIRE}, {"args": {"rate": 1}}, "script.args.rate: train.py ignores it"),
        ({"train": THREAD}, {}, "trains in another thread"),
        ({"train": "args.per_device_train_batch_size = 2\ntrainer.train()"}, {}, "changes its batch size"),
        ({"arguments": "args = TrainingArguments(deepspeed='a.json')"}, {}, "FSDP or DeepSpeed"),
        ({}, {"args": {"rate": 1}}, "script.args.rate: train.py ignores it"),
        ({"before": SWALLOWED}, {"args": {"rate": 1}}, "unrecognized arguments: --rate 1"),
        ({"before": "os.environ['A'] = '2'"}, {"env": {"A": 1}}, "script.env.A: the script sets"),
        ({}, {"training": {"learnig_rate": 1}}, "has no such field. Did you mean learning_rate?"),
        ({"trainer": SCHEDULE}, {"training": {"warmup_steps": 2}}, "own schedule would ignore it. Remove"),
        (
            {"trainer": f"print(args.learning_rate){SCHEDULE}"},
            {"training": {"learning_rate": 0.2}},
            "training.learning_rate is 0.2, but the script's own optimizer has 0.5",
        ),
    ],
)
def test_refusals(script, parts, config, message):
    assert message in script(source(**parts), expect="failed", **config).ended.reason


def test_unread_variables_are_reported(script):
    text = source("from collections import UserDict; UserDict(os.environ)['COPIED']")
    [unread] = script(text, env={"MAX_ROWS": 8, "COPIED": 1, "TYPO": 1}).of(records.Unread)
    assert list(unread.advice) == ["script.env.TYPO"]


GUARDED = """
try:
    result = trainer.train()
except BaseException:
    tell("except")
finally:
    tell("finally")
"""


def test_only_the_winner_runs_what_follows_train(script, told):
    text = source(train=GUARDED, after="tell(result.metrics['train_loss'], len(trainer.state.log_history))")
    script(text, expect="collapsed", env={"MAX_ROWS": 1}, memory={"min_batch_size": 2})
    trial = script(text)
    assert told() == []
    assert checked(trial)[0] == {}
    assert told() == [["finally"], [pytest.approx(sum(trial.series("train_loss")) / 2, rel=1e-3), 5]]


@pytest.mark.parametrize(
    ("after", "is_tested", "caveat"),
    [
        ("trainer.predict(test); trainer.evaluate(); trainer.evaluate(valid); trainer.predict(train)", 1, ""),
        ("trainer.predict(test); trainer.evaluate(rows(4)); sys.exit(0)", True, ""),
        ("trainer.eval_dataset = test; trainer.evaluate()", True, ""),
        ("Trainer(model, args).evaluate(eval_dataset=test)", True, ""),
        ("trainer.evaluate(rows(4), metric_key_prefix='train')", False, ""),
        ("trainer.evaluate(test); trainer.predict(valid[::-1]); trainer.predict(train[3:])", True, ""),
        ("trainer.evaluate(test); trainer.predict([row | {'labels': 0.0} for row in rows(3)])", True, ""),
        ("trainer.evaluate(test); model.layer.disable_adapters = True; trainer.evaluate(rows(3))", True, ""),
        ("Trainer(Line(), args).evaluate(test)", False, "tests other weights"),
        ("trainer.evaluate(test); 1 / 0", True, "failed after its train(): ZeroDivisionError"),
    ],
)
def test_which_evaluation_is_the_test(script, tmp_path, after, is_tested, caveat):
    plain = plain_run(tmp_path, source())
    metrics, done = checked(script(source(after=after)))
    wanted = plain["trainer"].evaluate(plain["test"])["eval_loss"]
    assert metrics == ({"loss": pytest.approx(wanted, rel=1e-5)} if is_tested else {})
    assert [caveat in each.text for each in done.of(records.Caveat)] == [True] * bool(caveat)


@pytest.mark.parametrize(
    "train",
    [
        "trainer.train(); trainer.predict(test); trainer.train()",
        f"for fold in 1, 2: {TRAINER}; trainer.train(); trainer.predict(valid).predictions - range(6)",
    ],
)
def test_the_smoke_test_finds_a_second_training(new_folder, train):
    ended = run(make_spec(new_folder(), source(train=train)), "failed", smoke_test).ended
    assert ended.reason.startswith("train.py calls train() a second time")


def test_a_second_training_behind_an_outside_effect_rejects_the_winner(script, told):
    trial = script(source(after="os.system('true'); tell('done'); trainer.train()"))
    run(trial.spec, job=smoke_test)
    assert told() == []
    [rejected] = checked(trial)[1].of(records.Rejected)
    assert "calls train() a second time" in rejected.reason


def test_a_smaller_batch_starts_from_fresh_modules(new_folder, told, monkeypatch):
    before = """
    import shared, typing, weakref
    shared.runs += 1
    tell(shared.runs, sys.last_model() is None)
    typing.Optional[Line]  # Its cache keeps the class, and so the script's globals.
    sys.last_model = weakref.ref(model)
    """
    monkeypatch.setattr(sys, "last_model", lambda: None, raising=False)
    text = source(before)
    spec = make_spec(new_folder(), text, memory={"on_oom": "shrink"}, env={"MAX_ROWS": 4})
    Path(spec.code_folder, "shared.py").write_text("runs = 0")
    assert run(spec).batch_sizes == [8, 4]
    assert told() == [[1, True], [1, True]]


def test_a_resumed_trial_ends_as_an_unbroken_one(script, new_folder):
    text = source(arguments="", trainer=SUBCLASS)
    spec, checks = make_spec(new_folder(), text), iter([False, True])
    run(spec, "interrupted", is_interrupted=lambda: next(checks, False))
    resumed = run(spec)
    assert "goes on from its checkpoint at step 1" in resumed.notices
    assert resumed.saved.equal(script(text).saved)
