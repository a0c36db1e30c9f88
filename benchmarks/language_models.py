"""Measures a LoRA trial of a language model: what fits under one limit, and a step beside TRL's.

    DATA_DIR=... python -m benchmarks.language_models {memory,vocabulary,steps} [--model NAME] [--device cuda]

`memory` finds the rows of 512 tokens that fit: with the model's own loss over whole logits, with the chunked
loss, and with the rescue too. `vocabulary` does so for the same body with 150,000 words. `steps` has the chat
task and TRL's SFTTrainer take their steps in turn, on the same examples.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import transformers
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from orchestrator.config.loader import load_config
from trials.data.loading import load_splits, open_split
from trials.selftest.timings.turns import UNTIMED_STEPS, step_seconds
from trials.spec import TrialSpec
from trials.tasks import find_task
from trials.training.setup.components import built_in_components
from trials.training.setup.trainer import build_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, LARGE_VOCABULARY = 512, 150_000
LORA = {"rank": 8, "alpha": 16}
# A probe of many rows takes minutes on a CPU, so the search ends at the batch.
BATCH_SIZE, RESCUED_BATCH_SIZE = 8, 32


def trial(folder: Path, options: argparse.Namespace, **config: Any) -> TrialSpec:
    config["model"] = {"name": options.model, "lora": LORA}
    config["training"] |= {"bf16": options.bf16, "logging_strategy": "no", "eval_strategy": "no"}
    (folder / "sweep.yaml").write_text(json.dumps(config | {"parameters": {}}))
    loaded, task = load_config(folder / "sweep.yaml", []), config["task"]
    splits = load_splits(loaded.data_source({}), find_task(task).roles, folder / "data")
    place, gpus = str(folder), int(options.device == "cuda")
    return TrialSpec(
        task, loaded.settings({}), splits, "loss", "minimize", place, place, loaded.memory(), gpus=gpus
    )


def memory(folder: Path, options: argparse.Namespace, with_rescue: bool = True) -> Iterator[list[object]]:
    with Path(os.environ["DATA_DIR"], "wikitext2", "train.jsonl").open() as file:
        words = " ".join(json.loads(line)["text"] for line in file).split()
    texts = [" ".join(words[at * LENGTH : (at + 1) * LENGTH]) for at in range(2 * options.rescued_batch_size)]
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    yield ["Loss", "Rows that fit", "Tokens", "Times", "Peak, MB"]
    baseline = None
    for name in ["whole logits", "chunks"] + ["chunks and rescue"] * with_rescue:
        rescue = "rescue" in name
        size = options.rescued_batch_size if rescue else options.batch_size
        spec = trial(
            folder,
            options,
            task="causal-lm",
            data={"files": "rows.jsonl", "max_length": LENGTH},
            training={"batch_size": size, "max_steps": 1},
            memory={"limit": options.limit, "rescue": rescue, "min_batch_size": size // 2 if rescue else 1},
        )
        components = built_in_components(spec, for_test=False)
        if baseline is None:
            components.trainer_class = transformers.Trainer
            del components.keywords["notices"]
        trainer = build_trainer(spec, components)
        trainer.train()
        rows, peak = trainer.settled_batch_size, trainer.peak_memory_mb
        baseline, bound = baseline or rows, " or more" if rows == size else ""
        yield [name, f"{rows}{bound}", rows * LENGTH, f"{rows / baseline:.2f}{bound}", f"{peak:,.0f}"]
        del trainer, components


def vocabulary(folder: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model.resize_token_embeddings(LARGE_VOCABULARY, mean_resizing=False)
    model.save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(folder / "model")
    options.model = str(folder / "model")
    del model
    yield from memory(folder, options, with_rescue=False)


def steps(folder: Path, options: argparse.Namespace) -> Iterator[list[object]]:
    training = {"batch_size": options.batch_size, "max_steps": UNTIMED_STEPS + options.steps}
    data = {"files": str(Path(os.environ["DATA_DIR"], "instructions", "train.json")), "max_length": LENGTH}
    spec = trial(folder, options, task="chat", data=data, training=training)
    ours = build_trainer(spec, built_in_components(spec, for_test=False))
    rows = [{"messages": json.loads(text)} for text in open_split(spec.splits, "train")["messages"]]
    args = SFTConfig(
        str(folder),
        per_device_train_batch_size=options.batch_size,
        max_steps=training["max_steps"],
        assistant_only_loss=True,
        # Both are on by default. Checkpointing would cost it a third more time.
        bf16=options.bf16,
        gradient_checkpointing=False,
        use_cpu=options.device == "cpu",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    theirs = SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=ours.model.dtype),
        args,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear"
        ),
    )
    totals = [sum(each[UNTIMED_STEPS:]) for each in step_seconds([theirs, ours], options.device)]
    yield ["Trainer", "ms a step", "Share of TRL's time"]
    for name, total in zip(("TRL's SFTTrainer", "chat"), totals, strict=True):
        yield [name, f"{1000 * total / options.steps:,.0f}", f"{total / totals[0]:.2f}"]


def main() -> None:
    measures = {each.__name__: each for each in (memory, vocabulary, steps)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--limit", default="4GB")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    parser.add_argument("--rescued-batch-size", type=int, default=RESCUED_BATCH_SIZE)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    if "DATA_DIR" not in os.environ:
        parser.error("set DATA_DIR to the folder that holds wikitext2 and instructions")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    table = sys.stdout
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        for at, row in enumerate(measures[options.measure](Path(folder), options)):
            rule = "" if at else f"\n{'|---' * len(row)}|"
            print(f"| {' | '.join(map(str, row))} |{rule}", file=table, flush=True)


if __name__ == "__main__":
    main()
