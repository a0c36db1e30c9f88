"""Any collator and any loss give a stock Trainer's gradient and predictions, or a refusal."""

import random
from itertools import accumulate

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer

from tests.trials.batching.support import logged, make_trainer, weight_gap
from trials.batching import AutoBatchTrainer, CannotSplit

WORDS, WIDTH, CLASSES = 30, 6, 3


def make_examples(rng, count):
    """Returns texts with a label for some tokens. In some datasets nearly all of them are alike."""
    alike = rng.choice([0, 0, 0.95])

    def example():
        length, labelled = (6, 1) if rng.random() < alike else (rng.randint(2, 12), 0.7)
        ids = [rng.randrange(2, WORDS) for _ in range(length)]
        return {
            "ids": ids,
            "tags": [at % CLASSES if rng.random() < labelled or at == ids[0] else -100 for at in ids],
        }

    return [example() for _ in range(count)]


def padded(sequences, value):
    return pad_sequence([torch.tensor(each) for each in sequences], True, value)


def stacked(examples):
    ids = padded([each["ids"] for each in examples], 0)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": padded([each["tags"] for each in examples], -100),
    }


def unstacked(batch):
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), batch["labels"], strict=True)
    return [(ids[kept], labels[kept]) for ids, kept, labels in rows]


def flattened(examples):
    ids, tags = (torch.tensor([[at for each in examples for at in each[name]]]) for name in ("ids", "tags"))
    return {
        "input_ids": ids,
        "labels": tags,
        "ends": torch.tensor([*accumulate(len(each["ids"]) for each in examples)]),
    }


def unflattened(batch):
    parts = (batch[name][0].tensor_split(batch["ends"][:-1]) for name in ("input_ids", "labels"))
    return list(zip(*parts, strict=True))


def ragged(examples):
    return {
        "input_ids": [torch.tensor(each["ids"]) for each in examples],
        "tags": [torch.tensor(each["tags"]) for each in examples],
    }


def paired(examples):
    return stacked(examples + [{"ids": each["ids"][::-1], "tags": each["tags"]} for each in examples])


def unpaired(batch):
    rows = unstacked(batch)
    pairs = zip(rows[: len(rows) // 2], rows[len(rows) // 2 :], strict=True)
    return [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]


def packed(examples):
    """Adds none, one or two patches for each example, as many as the examples on average."""
    counts = [each["ids"][0] % 3 for each in examples]
    patches = [each["ids"][1] for each, count in zip(examples, counts, strict=True) for _ in range(count)]
    return stacked(examples) | {
        "patches": torch.tensor(patches, dtype=torch.long),
        "counts": torch.tensor(counts),
    }


def unpacked(batch):
    rows = zip(unstacked(batch), batch["patches"].split(batch["counts"].tolist()), strict=True)
    return [((ids + patches.sum()) % WORDS, labels) for (ids, labels), patches in rows]


# Each has a collator, and a function that gives the model each example's tokens and labels back.
LAYOUTS = {
    "stacked": (stacked, unstacked),
    "sorted": (lambda examples: stacked(sorted(examples, key=lambda each: len(each["ids"]))), unstacked),
    "flattened": (flattened, unflattened),
    "ragged": (ragged, lambda batch: list(zip(batch["input_ids"], batch["tags"], strict=True))),
    "nested": (
        lambda examples: {"views": [stacked(examples), {"count": len(examples)}]},
        lambda batch: unstacked(batch["views"][0]),
    ),
    "paired": (paired, unpaired),
    "packed": (packed, unpacked),
}
SPLITTABLE = {
    "mean over examples": lambda losses, pooled: torch.stack([each.mean() for each in losses]).mean(),
    "mean over tokens": lambda losses, pooled: torch.cat(losses).mean(),
    "sum": lambda losses, pooled: torch.cat(losses).sum() / 10,
}
COUPLED = {
    "in-batch negatives": lambda losses, pooled: functional.cross_entropy(
        pooled @ pooled.T.tanh(), torch.arange(len(pooled))
    ),
    "batch statistics": lambda losses, pooled: (
        torch.cat(losses).mean() + (pooled - pooled.mean(0)).square().mean()
    ),
    "worst example": lambda losses, pooled: torch.stack([each.mean() for each in losses]).max(),
    "two means": lambda losses, pooled: torch.cat(losses).mean() + pooled.square().mean(),
    "root of a mean": lambda losses, pooled: torch.cat(losses).square().mean().sqrt(),
}


class Tagger(nn.Module):
    def __init__(self, unpack, reduce):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.unpack, self.reduce = unpack, reduce

    def forward(self, return_loss=True, **batch):
        losses, pooled = [], []
        for ids, labels in self.unpack(batch):
            logits = self.head(self.embedding(ids).tanh())
            losses.append(functional.cross_entropy(logits, labels, reduction="none")[labels != -100])
            pooled.append(logits.mean(0))
        loss = self.reduce(losses, torch.stack(pooled)).clone()  # Trainer scales it in place.
        return {"loss": loss, "pooled": torch.stack(pooled)}


def masking(collate, source):
    """Returns a collator that first masks tokens in place, with a generator of its own or a global one."""
    own = random.Random(0)
    draws = {
        "own": lambda: own.random(),
        "numpy": lambda: numpy.random.rand(),
        "torch": lambda: torch.rand(()),
    }

    def collate_masked(examples):
        for each in examples:
            each["ids"] = each["ids"][:2] + [1 if draws[source]() < 0.3 else at for at in each["ids"][2:]]
        return collate(examples)

    return collate_masked


class Items(torch.utils.data.Dataset):
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, at):
        return dict(self.examples[at])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return map(dict, self.examples)


def run(folder, cls, layout, reduce, examples, masks=None, data=Items, args=None, **options):
    collate, unpack = LAYOUTS[layout]
    args = {
        "per_device_train_batch_size": 9,
        "max_steps": 4,
        "max_grad_norm": 0,
        "remove_unused_columns": False,
        "accelerator_config": {"dispatch_batches": False if cls is Trainer else None},
    } | (args or {})
    collator = masking(collate, masks) if masks else collate
    trainer = make_trainer(
        folder,
        cls=cls,
        model=Tagger(unpack, reduce),
        rows=data(examples),
        args=args,
        data_collator=collator,
        **options,
    )
    trainer.train()
    return trainer


def assert_as_stock(ours, stock, examples):
    assert ours.exactness == "exact"
    assert weight_gap(stock, ours) < 1e-5
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-4)
    outputs = []
    for trainer in (ours, stock):
        torch.manual_seed(1), numpy.random.seed(1)
        outputs.append(trainer.predict(Items(examples[:12])))
    numpy.testing.assert_allclose(outputs[0].predictions, outputs[1].predictions, atol=1e-4)
    assert outputs[0].metrics["test_loss"] == pytest.approx(outputs[1].metrics["test_loss"], rel=1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_a_generated_case_gives_stocks_gradient_or_a_refusal(tmp_path, seed):
    rng = random.Random(seed)
    layout, loss = rng.choice(list(LAYOUTS)), rng.choice([*SPLITTABLE, *SPLITTABLE, *COUPLED])
    case = layout, (SPLITTABLE | COUPLED)[loss], make_examples(rng, rng.randint(30, 45))
    options = {
        "masks": rng.choice([None, None, "own", "numpy", "torch"]),
        "data": rng.choice([Items, Stream]),
        "args": {"gradient_accumulation_steps": rng.choice([1, 1, 2])},
    }
    stock = run(tmp_path, Trainer, *case, **options)
    try:
        ours = run(tmp_path, AutoBatchTrainer, *case, **options, max_micro_batch=rng.randint(2, 5))
    except CannotSplit:
        # A ragged batch has no input that names its label tokens, and no tensor that holds its draws.
        is_hidden = layout in ("ragged", "nested") and (loss == "mean over tokens" or options["masks"])
        assert loss in COUPLED or is_hidden
        return
    assert weight_gap(stock, ours) < 1e-5
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-4)


@pytest.mark.parametrize("loss", ["mean over examples", "sum"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_split_in_training_and_in_evaluation(tmp_path, layout, loss):
    case = layout, SPLITTABLE[loss], make_examples(random.Random(1), 30)
    ours = run(tmp_path, AutoBatchTrainer, *case, max_micro_batch=4)
    assert ours.settled_batch_size == 4
    assert_as_stock(ours, run(tmp_path, Trainer, *case), case[-1])


@pytest.mark.parametrize("layout", ["stacked", "flattened", "paired", "packed"])
@pytest.mark.parametrize(("masks", "workers"), [("own", 0), ("numpy", 0), ("torch", 1)])
def test_a_random_collator_gives_each_example_stocks_draw(tmp_path, layout, masks, workers):
    case = layout, SPLITTABLE["mean over tokens"], make_examples(random.Random(1), 36)
    options = {"masks": masks, "args": {"dataloader_num_workers": workers}}
    whole = (
        run(tmp_path, AutoBatchTrainer, *case, **options)
        if workers
        else run(tmp_path, Trainer, *case, **options)
    )
    ours = run(tmp_path, AutoBatchTrainer, *case, **options, max_micro_batch=2)
    assert (ours.exactness, weight_gap(whole, ours) < 1e-5) == ("exact", True)


def test_a_stream_whose_first_batch_cannot_tell_the_rules_apart_is_checked_again(tmp_path):
    alike = [{"ids": [2 + at, 3, 4], "tags": [0, 1, at % CLASSES]} for at in range(9)]
    case = "stacked", SPLITTABLE["mean over examples"], alike + make_examples(random.Random(1), 27)
    ours = run(tmp_path, AutoBatchTrainer, *case, data=Stream, max_micro_batch=3)
    assert_as_stock(ours, run(tmp_path, Trainer, *case, data=Stream), case[-1][9:])


def test_patches_that_are_as_many_as_the_rows_by_chance_are_not_sliced(tmp_path):
    def example(patches, at):
        return {"ids": [3 + patches, 2 + at, *[5] * (at % 4)], "tags": [0, 1, *[2] * (at % 4)]}

    examples = [example(count, at) for at, count in enumerate([1] * 9 + [0, 2, 1] * 6)]
    case = "packed", SPLITTABLE["mean over tokens"], examples
    ours = run(tmp_path, AutoBatchTrainer, *case, data=Stream, max_micro_batch=2)
    assert_as_stock(ours, run(tmp_path, Trainer, *case, data=Stream), examples[6:])


def test_a_loader_that_hides_its_examples_still_trains_with_ample_memory(tmp_path):
    class ReadyMade(Trainer):
        def get_train_dataloader(self):
            return [packed(self.train_dataset.examples[at : at + 9]) for at in (0, 9, 18)]

    case = "packed", SPLITTABLE["mean over tokens"], make_examples(random.Random(1), 27)
    stock, ours = (
        run(tmp_path, cls, *case) for cls in (ReadyMade, type("Ours", (AutoBatchTrainer, ReadyMade), {}))
    )
    assert (ours.exactness, weight_gap(stock, ours)) == ("unsplittable", 0)


def test_a_callback_still_gets_plain_batches_from_the_loader(tmp_path):
    trainer = run(
        tmp_path, AutoBatchTrainer, "flattened", SPLITTABLE["sum"], make_examples(random.Random(1), 9)
    )
    assert next(iter(trainer.callback_handler.train_dataloader)).keys() == {"input_ids", "labels", "ends"}
