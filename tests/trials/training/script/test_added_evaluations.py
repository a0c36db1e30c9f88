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
