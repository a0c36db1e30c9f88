"""Measures `generate` and `run_pipeline` against transformers' own.

    DATA_DIR=/path/to/data python benchmarks/inference.py [beams] [overhead] [pipeline]

Times are the process's CPU time on one thread, with the contenders taking turns, so that other work on the
machine weighs on all alike.
"""

import argparse
import csv
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers

from trials.batching.memory.cpu_tracker import LiveTensors
from trials.inference import generate, run_pipeline
from trials.units import MB

BERT = "google/bert_uncased_L-2_H-128_A-2"
SEARCH = {"num_beams": 5, "length_penalty": 0.6, "num_return_sequences": 3, "max_new_tokens": 12}
PROMPT_WORDS = (12, 45, 90, 130)
LIMIT_SHARES = (0.12, 0.15, 0.18, 0.22, 0.26, 0.3, 0.35, 0.4, 0.45, 0.6)  # of stock's peak for one prompt
# The step between the rows taken, and the fixed sizes around stock's best.
DATASETS = {"banking77/test.csv": (1, (8, 16, 32, 64)), "mts_dialog/train.csv": (3, (1, 2, 4, 8))}


def texts_of(name: str) -> list[str]:
    with Path(os.environ["DATA_DIR"], name).open(encoding="utf-8", newline="") as file:
        lines = map(json.loads, file) if name.endswith(".jsonl") else csv.DictReader(file)
        return [row["text"] for row in lines]


def generators() -> list[tuple[str, Any, dict[str, Any]]]:
    """Returns each model with a call on four prompts of mixed lengths."""
    paragraphs = [text.split() for text in texts_of("wikitext2/train.jsonl") if len(text.split()) > 130]
    prompts = [" ".join(words[:count]) for words, count in zip(paragraphs, PROMPT_WORDS, strict=False)]
    found = []
    for name, auto_class, prefix, side in (
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, "summarize: ", "right"),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, "", "left"),
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batch = tokenizer([prefix + prompt for prompt in prompts], padding=True, return_tensors="pt")
        found.append((name, auto_class.from_pretrained(name), dict(batch) | SEARCH))
    return found


def with_peak(work: Callable[[], Any]) -> tuple[Any, float]:
    """Returns the result, and the most MB of tensors that the work had alive, without the weights."""
    with LiveTensors() as tensors:
        return work(), tensors.peak / MB


def beams() -> None:
    print("| Model | Stock, 4 prompts | Stock, 1 prompt | Limit | Peak | Beams at once | Same tokens |")
    for name, model, call in generators():
        weights = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
        wanted, whole = with_peak(partial(model.generate, **call))
        first = {key: call[key][:1] for key in ("input_ids", "attention_mask")}
        _, single = with_peak(partial(model.generate, **call | first))
        for share in LIMIT_SHARES:  # It stops at the lowest at which one beam fits.
            limit = round(single * share)
            rows: list[int] = []
            head = model.get_output_embeddings()
            with head.register_forward_hook(lambda _, __, logits, rows=rows: rows.append(len(logits))):
                try:
                    found, peak = _limited(model, call, weights + limit * MB)
                except torch.OutOfMemoryError:
                    continue
            print(
                f"| {name} | {whole:.0f} | {single:.0f} | {limit} | {peak:.0f} | {min(rows)} to {max(rows)} "
                f"| {torch.equal(found, wanted)} |"
            )
            break
        else:
            print(f"| {name} | {whole:.0f} | {single:.0f} | one beam does not fit | | | |")


def _limited(model: Any, call: dict[str, Any], limit: int) -> tuple[Any, float]:
    """Returns the tokens, and the peak of a second call, because the first one runs into the limit."""
    found = generate(model, memory_limit=limit, **call)
    again, peak = with_peak(lambda: generate(model, memory_limit=limit, **call))
    assert torch.equal(found, again)
    return found, peak


def take_turns(contenders: dict[Any, Callable[[], Any]], rounds: int) -> dict[Any, list[float]]:
    seconds: dict[Any, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            started = time.process_time()
            contenders[name]()
            seconds[name].append(time.process_time() - started)
    return seconds


def overhead() -> None:
    print("| Model | Beams | Stock, s | generate, s | Median ratio |")
    for name, model, call in generators():
        short = {
            key: call[key][1:2, call["attention_mask"][1].bool()] for key in ("input_ids", "attention_mask")
        }
        for count in (1, 5):
            options = short | {"num_beams": count, "max_new_tokens": 8}
            model.generate(**options)
            contenders = {
                "stock": partial(model.generate, **options),
                "ours": partial(generate, model, **options),
            }
            stock, ours = take_turns(contenders, rounds=12).values()
            ratio = statistics.median(one / other for one, other in zip(ours, stock, strict=True))
            figures = statistics.median(stock), statistics.median(ours), ratio
            print(f"| {name} | {count} |", *(f"{figure:.3f} |" for figure in figures))


def pipeline() -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=77)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    pipe = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
    options = {"truncation": True, "max_length": 512}
    for name, (step, sizes) in DATASETS.items():
        texts = texts_of(name)[::step]
        wanted = pipe(texts, **options)
        found = [each[0] for each in run_pipeline(pipe, texts, **options)]
        pairs = list(zip(found, wanted, strict=True))
        same = sum(one["label"] == other["label"] for one, other in pairs)
        error = max(abs(one["score"] - other["score"]) for one, other in pairs)
        contenders = {size: partial(pipe, texts, batch_size=size, **options) for size in sizes}
        contenders["ours"] = lambda texts=texts: list(run_pipeline(pipe, texts, **options))
        rates = {key: len(texts) / statistics.median(each) for key, each in take_turns(contenders, 3).items()}
        best = max(sizes, key=rates.__getitem__)
        print(f"{name}: {same} of {len(texts)} labels the same, scores within {error:.0e}")
        print("  rows a second:", ", ".join(f"{key}: {rate:.0f}" for key, rate in rates.items()))
        print(f"  {rates['ours'] / rates[best]:.2f} times the best fixed size, {best}")


def main() -> None:
    parts = {"beams": beams, "overhead": overhead, "pipeline": pipeline}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    names = parser.parse_args().parts or list(parts)
    if not set(names) <= set(parts) or "DATA_DIR" not in os.environ:
        parser.error(f"set DATA_DIR, and choose from {', '.join(parts)}")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
