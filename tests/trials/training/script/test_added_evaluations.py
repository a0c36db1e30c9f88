import runpy
from dataclasses import replace

import pytest

from tests.trials.training.script.support import make_spec, run, source

NOISY = """
from transformers import TrainerCallback, default_data_collator
own = torch.Generator().manual_seed(0)

def noisy(rows):
    batch = default_data_collator(rows)
    return batch | {"x": batch["x"] + torch.rand(2) + torch.rand(2, generator=own)}

class Telling(TrainerCallback):
    def on_train_end(self, *args, **kwargs):
        tell(*torch.nn.utils.parameters_to_vector(model.parameters()).tolist())

trainer = Trainer(model, args, noisy, train, valid, callbacks=[Telling()])
"""


@pytest.mark.parametrize("strategy", ["no", "epoch", "steps"])
def test_they_leave_the_draws_as_in_the_plain_run(tmp_path, told, strategy):
    arguments = f'args = TrainingArguments("out", eval_strategy="{strategy}", eval_steps=3, **usual)'
    text = source(arguments=arguments, trainer=NOISY)
    spec = replace(make_spec(tmp_path, text), evaluate_every_epoch=True, evaluate_at_epochs=(0.3, 0.9, 1.3))
    assert len(run(spec).scores) == 4
    runpy.run_path(str(tmp_path / "code" / "train.py"))
    ours, plain = told()
    assert ours == plain


PATIENT = """
from transformers import EarlyStoppingCallback
usual |= dict(num_train_epochs=9, learning_rate=0.5, lr_scheduler_type="reduce_lr_on_plateau")
usual |= dict(eval_strategy="epoch", metric_for_best_model="flat", lr_scheduler_kwargs={"patience": 0})
trainer = Trainer(model, TrainingArguments("out", save_strategy="no", **usual), None, train, valid)
trainer.compute_metrics = lambda prediction: {"flat": 1}
trainer.add_callback(EarlyStoppingCallback(2))
"""


def test_they_use_up_no_patience(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = replace(make_spec(tmp_path, source(trainer=PATIENT)), evaluate_at_epochs=(0.3, 1.3))
    trial = run(spec)
    plain = runpy.run_path(str(tmp_path / "code" / "train.py"))["trainer"]
    assert trial.last.optimizer_steps == plain.state.global_step == 6
    assert trial.scores[-1] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-5)
