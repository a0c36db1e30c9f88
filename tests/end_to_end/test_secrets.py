"""Retrains a script that spills its secrets in every way that it can, and searches all that is stored."""

import json
import random
from pathlib import Path

from tests.orchestrator.tracking.support import add_empty_store
from tests.trials.masking.support import Planter

SCRIPT = """
import ctypes, json, os, subprocess, sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from transformers import BertConfig, BertForSequenceClassification
from transformers import Trainer, TrainerCallback, TrainingArguments

given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
width = int(given.pop("--width"))
held = [*given.values(), *(os.environ[name] for name in ("DATABASE", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY"))]
spilled = " ".join([*held, repr(held), json.dumps(held), *map(quote, held)])
print("printed:", spilled)
ctypes.CDLL(None).dprintf(2, b"from C: %s\\n", spilled.encode())
subprocess.run(["echo", "from a child:", spilled])


@dataclass
class Arguments(TrainingArguments):
    note: str = ""


class Spills(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        if width == 4 and state.global_step == 3:
            subprocess.run(["cp", "-r", os.environ["SWEEPS"], os.environ["COPY"]])
            raise ValueError(f"cannot log in with {spilled}")


rows = [{"input_ids": [word, 1], "labels": word % 2} for word in range(8)]
sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
trainer = Trainer(
    BertForSequenceClassification(BertConfig(hidden_size=width, note=held[-1], **sizes)),
    Arguments("out", max_steps=4, hub_token=os.environ["HF_TOKEN"], note=held[-1]),
    train_dataset=rows,
    eval_dataset=rows,
    callbacks=[Spills()],
)
trainer.train()
trainer.save_model()
trainer.predict([{"input_ids": [word, 2], "labels": word % 2} for word in range(8)])
Path("given.json").write_text(json.dumps(given))
"""


def test_no_planted_secret_is_in_any_file_or_record(project, tmp_path_factory):
    planter = Planter(random.Random(0))
    args = {f"a{number}-{name}": value for number in range(30) for name, value in [planter.named()]}
    args |= {f"source{number}": planter.uri() for number in range(30)}
    add_empty_store(project.folder, tmp_path_factory)
    (project.folder / "train.py").write_text(SCRIPT)
    project.write(
        task="train.py",
        script={"args": args, "env": {"DATABASE": planter.uri()}},
        parameters={"script.args.width": [8, 4]},
        search={"method": "grid"},
        metric={"name": "loss", "goal": "minimize"},
        recovery={"checkpoint_seconds": 0},
        resources={"max_concurrent": 1},
        tensorboard=True,
        notify=[f"json://127.0.0.1:9/{planter.plain()}"],
    )
    variables = {name: planter.plain() for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")}
    # Checkpoints and the snapshot are gone at the end, so the failing trial copies them.
    stored, midway = project.folder / "sweeps", project.root / "midway"
    variables |= {"SWEEPS": str(stored / "x"), "COPY": str(midway)}
    override = f"script.args.api_key={planter.plain()}"
    run = project.start("retrain", "--json", "--set", override, **variables).ends_with(0)

    result = run.summary
    failed = next(each for each in result["sweep"]["trials"] if each["outcome"] == "failed")
    folder = Path(result["sweep"]["directory"])
    assert result["decision"] == "promoted" and failed["reason"].startswith("ValueError: cannot log in with ")
    log = (folder / "trials" / failed["trial_id"] / "trial.log").read_text()
    assert all(f"{source}: ***" in log for source in ("printed", "from C", "from a child"))
    (given,) = folder.glob("trials/*/output/given.json")
    assert json.loads(given.read_text())["--api_key"] == "***"
    assert any(midway.rglob("checkpoint-*/config.json")) and any(midway.rglob("snapshot/**/train.py"))
    assert all(
        any(stored.rglob(name)) for name in ("MLmodel", "report.html", "training_args.bin", "events.*")
    )
    assert not planter.leaks(stored, midway, Path(project.environment["RAY_TMPDIR"]))
    assert not planter.found_in(run.out + run.err)
