"""Runs sweeps whose trials all complete, and whose results must still not be trusted."""

from tests.end_to_end.support import Records
from tests.orchestrator.notifying.support import TOKEN, opened_inbox

FORGETFUL = """
import scripted
from transformers import TrainerCallback

class Scale(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        model.layers.register_forward_hook(lambda layers, inputs, logits: logits * 3)

def build(settings):
    return scripted.build(settings) | {"callbacks": [Scale()]}
"""
BRIEF = {"batch_size": 16, "max_steps": 3, "learning_rate": 0.1}


def test_a_model_that_does_not_give_its_score_is_no_winner(project):
    project.write_scripted({}, task="forgetful:build", training=BRIEF)
    (project.folder / "forgetful.py").write_text(FORGETFUL)
    with opened_inbox() as inbox:
        notify = ("--set", f'notify=["{inbox.at("down")}", "{inbox.url}"]')
        run = project.start("sweep", "--json", *notify).ends_with(3)
        assert "The latest sweep has ended" in project.start("sweep", "--resume", *notify).ends_with(3).err
        project.start("status", *notify).ends_with(0)
        project.start("sweep", "--set", "data.files.train=tonight.csv", *notify).ends_with(2)
    ended, refused = inbox.messages
    assert (ended["type"], ended["title"]) == ("failure", "Sweep x failed: 1 failed")
    assert "Reason: trial 001 is no winner" in ended["message"]
    assert (refused["type"], refused["title"]) == ("failure", "Sweep x failed")
    assert "tonight.csv" in refused["message"]
    assert "warning: notify: URL 1 (json://) did not take the message" in run.err and TOKEN not in run.err
    assert "Reason: trial 001 is no winner: its saved model gives a validation recall@10 of" in run.err
    assert (run.summary["status"], run.summary["best"]) == ("failed", None)
    assert {each.info.status for each in Records(run.summary).all} == {"FAILED"}


def test_a_swept_key_that_nothing_reads_stops_the_sweep(project):
    project.write_scripted(
        {"learning_rate": [0.1, 0.2, 0.3]}, training=BRIEF, resources={"max_concurrent": 1}
    )
    run = project.start("sweep", "--json").ends_with(3)
    assert len(run.summary["trials"]) == 1
    assert run.summary["reason"].startswith(f"{project.config}:3: learning_rate: it is swept, but")
    assert "never reads it. Did you mean training.learning_rate?" in run.err
