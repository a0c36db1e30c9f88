"""Measures the bytes that a LoRA trial's jobs write, as Linux counts them, and the size of its frozen base.

python -m benchmarks.adapter_bytes [MODEL]
"""

import json
import math
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

from orchestrator.config.loader import load_config
from trials.data.loading import load_splits
from trials.records import Ended, Evaluated, Record
from trials.spec import TrialSpec
from trials.tasks import find_task
from trials.tasks.models.pretrained import load_base_model, load_tokenizer
from trials.training import jobs
from trials.training.merging import merge_job
from trials.units import MB

MODEL, TASK = "HuggingFaceTB/SmolLM2-135M-Instruct", "causal-lm"
TEXTS = ["The kettle is on.", "A heron stood in the reeds.", "Trains leave at noon.", "She tuned the cello."]
BASES = {"float32": [], "bf16": ["training.bf16=true"]}
BASES["4bit and bf16"] = [*BASES["bf16"], "model.quantization=4bit"]


def make_spec(folder: Path, model: str, *overrides: str) -> TrialSpec:
    """Returns a trial of one step an epoch. It validates on its training rows, so each epoch improves."""
    folder.mkdir()
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    config = {
        "task": TASK,
        "model": {"name": model, "lora": {"rank": 8}},
        "data": {"files": {"train": "rows.jsonl", "validation": "rows.jsonl"}},
        "training": {"batch_size": len(TEXTS), "learning_rate": 1e-3},
        "parameters": {},
    }
    (folder / "sweep.yaml").write_text(json.dumps(config))
    loaded = load_config(folder / "sweep.yaml", overrides)
    splits = load_splits(loaded.data_source({}), find_task(TASK).roles, folder / "data")
    return TrialSpec(TASK, loaded.settings({}), splits, "loss", "minimize", str(folder), str(folder))


def bytes_written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def measure(job: Callable[..., Ended], spec: TrialSpec) -> tuple[int, int]:
    """Returns the bytes that the job writes, with its log, and how often its score improves."""
    records: list[Record] = []
    before = bytes_written()
    with redirect_stdout(sys.stderr):
        ended = job(spec, records.append)
    if ended.outcome != "completed":
        sys.exit(ended.reason)
    return bytes_written() - before, len({each.best for each in records if isinstance(each, Evaluated)})


def main(model: str = MODEL) -> None:
    base = Path(cached_file(model, SAFE_WEIGHTS_NAME) or "").stat().st_size
    print(f"{model}: {base / MB:.1f} MB\n\n| Job | Improving evaluations | Written (MB) | Of the base |")
    print("|---|---|---|---|")

    def show(name: str, written: int, improvements: int) -> None:
        print(f"| {name} | {improvements or ''} | {written / MB:.1f} | {written / base:.1%} |", flush=True)

    with tempfile.TemporaryDirectory() as temporary:
        trials = {"1 epoch": (1, math.inf), "3 epochs": (3, math.inf), "2 epochs and a checkpoint": (2, 0)}
        for name, (epochs, seconds) in trials.items():
            spec = make_spec(Path(temporary, name), model, f"training.num_train_epochs={epochs}")
            show(f"A trial of {name}", *measure(jobs.train, replace(spec, checkpoint_seconds=seconds)))
        show("The merge of a kept trial", *measure(merge_job, spec))

        print("\n| Frozen base | Weights (MB) |\n|---|---|")
        for name, overrides in BASES.items():
            settings = make_spec(Path(temporary, name), model, *overrides).settings
            loaded = load_base_model(find_task(TASK)(settings, load_tokenizer(settings), []))
            scales = [each.quant_state.absmax for each in loaded.parameters() if hasattr(each, "quant_state")]
            print(f"| {name} | {sum(each.nbytes for each in (*loaded.parameters(), *scales)) / MB:.0f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
