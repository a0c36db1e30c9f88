"""Runs a sweep on the stock stack, as its documentation would have you write it.

That is Ray Tune with actor reuse and ASHA, `Trainer(auto_find_batch_size=True)` with dynamic padding, and
Ray's MLflow callback on SQLite. It tokenizes once, and saves no model.

    python -m orchestrator.selftest.stock_sweep CONFIG.json [--group-by-length] [--offline]

It reads the subset of a sweep's config that the benchmarks and `selftest` write, and prints every evaluation
as JSON. Run it only as a program: Ray then sends the workers `train` itself, without this module's imports.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import pandas
import ray
from datasets import Dataset
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from orchestrator.selftest.private_ray import never_start_the_dashboard


class ReportToTune(TrainerCallback):
    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        tune.report({"accuracy": metrics["eval_accuracy"], "epoch": state.epoch, "at": time.time()})


def accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


def train(values: dict[str, Any], settings: dict[str, Any], data: Any, classes: int, sampling: str) -> None:
    training = settings["training"] | {key.removeprefix("training."): value for key, value in values.items()}
    args = TrainingArguments(
        "trainer",
        per_device_train_batch_size=training.pop("batch_size"),
        per_device_eval_batch_size=64,
        auto_find_batch_size=True,
        train_sampling_strategy=sampling,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not settings["resources"]["gpus"],
        **training,
    )
    name, overrides = settings["model"]["name"], settings["model"]["config"]
    set_seed(args.seed)
    Trainer(
        AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes, **overrides),
        args,
        DataCollatorWithPadding(AutoTokenizer.from_pretrained(name)),
        data["train"],
        data["validation"],
        compute_metrics=accuracy,
        callbacks=[ReportToTune()],
    ).train()


def tokenized(config: dict[str, Any]) -> tuple[dict[str, Dataset], int]:
    data, tokenizer = config["data"], AutoTokenizer.from_pretrained(config["model"]["name"])
    tables = {name: pandas.read_csv(path, keep_default_na=False) for name, path in data["files"].items()}
    classes = sorted(set(tables["train"][data["columns"]["label"]]))
    splits = {}
    for name, table in tables.items():
        encoded = tokenizer(list(table["text"]), truncation=True, max_length=data["max_length"])
        labels = [classes.index(label) for label in table[data["columns"]["label"]]]
        splits[name] = Dataset.from_dict({**encoded, "labels": labels})
    return splits, len(classes)


def sweep(config: dict[str, Any], sampling: str) -> list[dict[str, Any]]:
    data, classes = tokenized(config)
    search = config.get("search")
    listed = tune.choice if search else tune.grid_search
    space = {
        key: listed(each) if isinstance(each, list) else tune.loguniform(each["min"], each["max"])
        for key, each in config["parameters"].items()
    }
    epochs, folder = config["training"]["num_train_epochs"], Path(config["output_dir"])
    address = config.get("ray", {}).get("address", "local")
    ray.init(address, include_dashboard=False, log_to_driver=False)
    trainable = tune.with_parameters(train, settings=config, data=data, classes=classes, sampling=sampling)
    if gpus := config["resources"]["gpus"]:
        trainable = tune.with_resources(trainable, {"cpu": 1, "gpu": gpus})
    results: Any = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=search["max_trials"] if search else 1,
            search_alg=BasicVariantGenerator(random_state=search["seed"] if search else 0),
            scheduler=ASHAScheduler("epoch", max_t=epochs, reduction_factor=2) if search else None,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=config.get("storage", str(folder)),
            callbacks=[MLflowLoggerCallback(f"sqlite:///{folder}/mlflow.db", experiment_name="stock")],
            verbose=0,
        ),
    ).fit()
    if results.errors:
        raise results.errors[0]
    return [
        {"score": row["accuracy"], "time": row["at"], "params": result.config}
        for result in results
        for row in result.metrics_dataframe.to_dict("records")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("--group-by-length", action="store_true")
    parser.add_argument("--offline", action="store_true", help="start Ray without its dashboard's process")
    options = parser.parse_args()
    if options.offline:
        never_start_the_dashboard()
    config = json.loads(options.config.read_text())
    Path(config["output_dir"]).mkdir(parents=True)
    os.chdir(config["output_dir"])  # MLflow puts its artifacts there.
    with contextlib.redirect_stdout(sys.stderr):
        evaluations = sweep(config, "group_by_length" if options.group_by_length else "random")
    print(json.dumps(evaluations))


if __name__ == "__main__":
    main()
