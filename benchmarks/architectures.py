"""Compares one split step with a stock Trainer's, on a tiny model of every architecture of every task.

    python -m benchmarks.architectures [MODEL_TYPE ...] [--task TASK] [--processes 2] [--json]

It exits 1 if any step differs or is unverified. docs/architectures.md has the method and the results.
"""

import argparse
import contextlib
import copy
import gc
import json
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection, wait
from typing import Any

import huggingface_hub
import psutil
import torch
import transformers
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

from benchmarks.tiny_configs import BOS, EOS, FIRST_WORD, PAD, UNKNOWN, VOCABULARY, tiny_configs
from trials.batching import AutoBatchMixin, CannotSplit
from trials.spec import LABEL_KINDS, Role, Settings
from trials.tasks import TASK_NAMES, find_task
from trials.tasks.base import Task
from trials.tasks.metrics import chunked_head

RESULTS = ("exact", "refused", "not buildable", "unverified", "differs")
WORDS = (9, 2, 30, 5, 17, 3, 12, 24, 1, 7)  # There is a row of each length.
MICRO_BATCH, CHUNK_TOKENS = 4, 16
LABELS = ["O", "B-X", "I-X"]
TOLERANCE = 1e-3
# A parameter's error is relative to its own gradient plus this share of the whole, as some are only rounding.
NOISE_FLOOR = 0.01
MAX_PARAMETERS, MAX_BYTES, MAX_CPU_SECONDS = 30_000_000, 4_000_000_000, 120
MAPPINGS = {
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
}


@dataclass(frozen=True)
class Case:
    task: str
    model_type: str
    architecture: str
    result: str = "not buildable"
    reason: str = "its process ran out of time or memory"
    error: float | None = None


@dataclass(frozen=True)
class Step:
    loss: float
    gradients: dict[str, torch.Tensor]
    trainer: Any


class NotBuildable(Exception):
    """Reports that the stock Trainer can train none of an architecture's tiny configs."""


def find_cases(tasks: list[str], model_types: list[str]) -> Iterator[Case]:
    for task in tasks:
        auto_class = find_task(task).auto_class
        for model_type, names in MAPPINGS[auto_class].items():
            name = names if isinstance(names, str) else names[0]
            if (not model_types or model_type in model_types) and (
                auto_class != "AutoModel" or encodes_text(model_type)
            ):
                yield Case(task, model_type, name)


def encodes_text(model_type: str) -> bool:
    """Leaves out the models of AutoModel that need an image, a sound or a decoder's input."""
    known = (
        modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
        MAPPINGS["AutoModelForSequenceClassification"],
    )
    is_text_tower = model_type.endswith("_text") and not model_type.endswith(("_to_text", "_lite_text"))
    if is_text_tower or any(model_type in each for each in known):
        return True
    heads = MAPPINGS["AutoModelForCausalLM"] | MAPPINGS["AutoModelForTokenClassification"]
    heads |= modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return model_type in heads and model_type not in MAPPINGS["AutoModelForSeq2SeqLM"]


def make_task(name: str) -> Task:
    special = {BOS: "<s>", PAD: "<pad>", EOS: "</s>", UNKNOWN: "<unk>"}
    backend = Tokenizer(
        models.WordLevel({special.get(at, f"w{at}"): at for at in range(VOCABULARY)}, "<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    cls = find_task(name)
    tree: dict[str, Any] = {"model": {"config": {}}, "data": {"max_length": 128}, "training": {}}
    for option in cls.options:
        section, key = option.key.split(".")
        tree[section][key] = option.default
    if "chat_template" in tree["model"]:
        tree["model"] |= {"chat_template": "plain", "lora": None}
    cls.prepare_tokenizer(tokenizer, settings := Settings(tree))
    return cls(settings, tokenizer, LABELS if cls.roles[-1].kind in LABEL_KINDS else [])


def make_examples(task: Task) -> list[dict[str, Any]]:
    draw = random.Random(0)

    def cell(role: Role, count: int) -> Any:
        if role.kind in ("text", "reply") and role != task.roles[0]:
            count = draw.choice(WORDS)
        words = [f"w{draw.randrange(FIRST_WORD, VOCABULARY)}" for _ in range(count)]
        tags = [draw.randrange(len(LABELS)) for _ in words]
        cells = {"text": " ".join(words), "class": tags[0], "number": draw.random(), "tags": tags}
        user, assistant = ({"role": each, "content": cells["text"]} for each in ("user", "assistant"))
        turns = {"prompt": [user], "reply": [assistant], "conversation": [user, assistant]}
        cells |= {kind: json.dumps(each) for kind, each in turns.items()} | {"classes": sorted(set(tags[:2]))}
        return cells.get(role.kind, words)

    columns = task.encode({each.name: [cell(each, n) for n in WORDS] for each in task.roles if each.required})
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def make_model(case: Case, task: Task, fields: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[case.model_type].from_dict(copy.deepcopy(fields))
    cls = getattr(transformers, case.architecture)
    for part in ("text_config", "decoder"):  # Some classes are that part of a larger model.
        if cls.config_class is type(getattr(config, part, None)):
            config = getattr(config, part)
    config.num_labels = len(task.labels) or 1
    config.pad_token_id = PAD
    if task.auto_class == "AutoModelForCausalLM":
        config.update({name: True for name in ("is_decoder", "causal") if hasattr(config, name)})
    with torch.device("meta"):
        size = cls(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    transformers.set_seed(0)
    model = cls(config).float()
    for parameter in model.parameters():  # A gate that starts at zero would hide what lies behind it.
        if parameter.is_floating_point():
            parameter.data += 0.02 * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


class GradientRecorder(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.gradients = {
            name: torch.zeros_like(each) if each.grad is None else each.grad.to_dense().clone()
            for name, each in model.named_parameters()
        }


def take_step(task: Task, model: Any, is_split: bool, seed: int = 0) -> Step:
    """Trains a copy of the model for one step, with the task's own Trainer and collator."""
    model, recorder = copy.deepcopy(model), GradientRecorder()
    keywords = {"processing_class": task.tokenizer} | task.trainer_keywords(model)
    cls = keywords.pop("trainer_class", transformers.Trainer)
    if is_split:
        cls, keywords["max_micro_batch"] = type("Split", (AutoBatchMixin, cls), {}), MICRO_BATCH
    elif task.is_scored_against_base:  # Its reference needs the mixin.
        cls, keywords["splitting"] = type("Whole", (AutoBatchMixin, cls), {}), "never"
    with tempfile.TemporaryDirectory() as folder:
        args = keywords.pop("arguments_class", transformers.TrainingArguments)(
            folder,
            per_device_train_batch_size=len(WORDS),
            max_steps=1,
            optim="sgd",
            max_grad_norm=0,
            logging_nan_inf_filter=False,
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            **keywords.pop("args", {}),
        )
        rows: Any = make_examples(task)
        if task.is_scored_against_base:  # Its reference is stored beside the rows.
            Dataset.from_list(rows).save_to_disk(f"{folder}/rows")
            rows = keywords["eval_dataset"] = Dataset.load_from_disk(f"{folder}/rows")
        trainer = cls(model=model, args=args, train_dataset=rows, **keywords)
        if not is_split and hasattr(trainer, "chunked_head"):
            trainer.chunked_head._body = None  # So the chunks are compared with whole logits too.
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(recorder)
        return Step(trainer.train().training_loss, recorder.gradients, trainer)


def norms(gradients: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.double().norm() for each in gradients.values()])


def largest_error(stock: Step, other: Step) -> tuple[float, str]:
    """Returns the largest relative error, of the loss or of a parameter's gradient, and which it is."""
    sizes = norms(stock.gradients)
    gaps = norms({name: other.gradients[name] - each for name, each in stock.gradients.items()})
    loss = torch.tensor([abs(other.loss / stock.loss - 1)])
    errors = torch.cat([loss, gaps / (sizes + NOISE_FLOOR * sizes.norm())]).nan_to_num(torch.inf)
    return float(errors.max()), ["the loss", *stock.gradients][errors.argmax()]


def stock_step(case: Case, task: Task) -> tuple[Any, Step]:
    """Returns the smallest model that the stock Trainer can train, and its step."""
    failures = []
    for fields in tiny_configs(case.model_type):
        try:
            model = make_model(case, task, fields)
            step = take_step(task, model, is_split=False)
            if not 0 < norms(step.gradients).norm() < torch.inf:
                raise ValueError("the stock Trainer's gradient is zero or not finite")
            return model, step
        except Exception as error:
            failures.append(one_line(error))
    raise NotBuildable(statistics.mode(failures))


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def compare(case: Case, report: Callable[[Case], None]) -> None:
    """Reports the result last. An earlier report stands if the process is killed."""
    task = make_task(case.task)
    try:
        model, stock = stock_step(case, task)
    except NotBuildable as error:
        return report(replace(case, reason=str(error)))
    except Exception as error:  # Even the default config cannot be made.
        return report(replace(case, reason=one_line(error)))
    report(replace(case, result="differs"))
    try:
        split = take_step(task, model, is_split=True)
    except CannotSplit as refusal:
        return report(replace(case, result="refused", reason=refusal.evidence))
    except Exception as error:
        return report(replace(case, result="differs", reason=one_line(error)))
    error, where = largest_error(stock, split)
    if split.trainer.exactness != "exact":
        result, reason = "unverified", f"it is tagged {split.trainer.exactness}"
    elif split.trainer.settled_batch_size != MICRO_BATCH:
        result, reason = "differs", f"it settled at {split.trainer.settled_batch_size}"
    elif error <= TOLERANCE:
        result, reason = "exact", ""
    elif largest_error(stock, take_step(task, model, is_split=False, seed=1))[0] > TOLERANCE:
        result, reason = "not buildable", "the stock Trainer's own step is random with dropout off"
    else:
        result, reason = "differs", f"{where} is off by {error:.1%}"
    return report(replace(case, result=result, reason=reason, error=error))


def compare_in_child(case: Case, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_BYTES,) * 2)
    with contextlib.redirect_stdout(sys.stderr):
        compare(case, pipe.send)


def survey(cases: list[Case], processes: int) -> Iterator[Case]:
    """Runs each case in a forked process, which may hang, crash or change a library's globals."""
    context = multiprocessing.get_context("fork")
    waiting, running = cases[::-1], {}
    while waiting or running:
        while waiting and len(running) < processes:
            case, (ours, theirs) = waiting.pop(), context.Pipe(duplex=False)
            # The model's module is imported once for all tasks. The child reports any error.
            with contextlib.suppress(Exception):
                getattr(transformers, case.architecture)
            gc.freeze()
            with theirs:
                process = context.Process(target=compare_in_child, args=(case, theirs), daemon=True)
                process.start()
            running[ours] = process, case
        for pipe in wait(list(running)):
            process, case = running.pop(pipe)
            try:
                running[pipe] = process, pipe.recv()
            except EOFError:
                process.join()
                yield case


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def counts_table(cases: list[Case]) -> str:
    rows = [["Task", *(each.capitalize() for each in RESULTS)]]
    for task in (*dict.fromkeys(each.task for each in cases), "All"):
        counts = Counter(each.result for each in cases if task in (each.task, "All"))
        rows.append([task, *(str(counts[result]) for result in RESULTS)])
    return markdown(rows)


def reasons_table(cases: list[Case]) -> str:
    """Lists the model types that are not exact, with a row for each reason."""
    groups: dict[tuple[str, str], list[Case]] = {}
    for case in sorted(cases, key=lambda each: RESULTS.index(each.result)):
        if case.result != "exact":
            groups.setdefault((case.result, case.reason.split(". ")[0]), []).append(case)
    rows = [["Result", "Model types", "Tasks", "Reason"]]
    for (result, reason), group in groups.items():
        types, tasks = {f"`{each.model_type}`" for each in group}, {each.task for each in group}
        rows.append([result.capitalize(), ", ".join(sorted(types)), ", ".join(sorted(tasks)), reason])
    return markdown(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="such as bert; all by default")
    parser.add_argument("--task", action="append", choices=TASK_NAMES, help="all by default")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--json", action="store_true", help="prints the counts and every case")
    options = parser.parse_args()
    cases = list(find_cases(options.task or list(TASK_NAMES), options.model_types))
    if unknown := set(options.model_types) - {each.model_type for each in cases}:
        parser.error(f"these tasks have no model of type {', '.join(sorted(unknown))}")
    if options.processes < 1:
        parser.error("--processes must be at least 1")

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configs name a model on the Hub.
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    disable_progress_bars()
    chunked_head.CPU_LOGITS, chunked_head.MIN_TOKENS = 1, CHUNK_TOKENS
    # The children inherit what a first step imports.
    for task in ("causal-lm", "chat", "preference"):
        compare(Case(task, "llama", "LlamaForCausalLM"), lambda _: None)
    done = []
    for case in survey(cases, options.processes):
        done.append(case)
        if case.result != "exact":
            print(f"{case.result}: {case.task} {case.model_type}: {case.reason}", file=sys.stderr)
    done.sort(key=lambda each: (TASK_NAMES.index(each.task), each.model_type))
    counts = {result: sum(each.result == result for each in done) for result in RESULTS}
    found = {"transformers": transformers.__version__, "counts": counts, "cases": list(map(asdict, done))}
    print(json.dumps(found, indent=1) if options.json else f"{counts_table(done)}\n\n{reasons_table(done)}")
    return int(counts["differs"] + counts["unverified"] > 0)


if __name__ == "__main__":
    sys.exit(main())
