"""Provides tiny real models, seeded data, and injected out-of-memory errors."""

import random

import torch
import transformers
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from trials.batching import AutoBatchTrainer

VOCABULARY = 60
CUDA_OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"


def build_model(kind, dropout=0.0, **overrides):
    torch.manual_seed(0)
    small = {"vocab_size": VOCABULARY, "pad_token_id": 0}
    layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    if kind in ("bert", "bert-tokens"):
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        config = transformers.BertConfig(**small | layers | rates | {"num_labels": 3} | overrides)
        head = "BertForSequenceClassification" if kind == "bert" else "BertForTokenClassification"
        return getattr(transformers, head)(config)
    if kind == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**small | shape | rates | overrides))
    if kind == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**small | layers | overrides))
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": dropout}
    config = transformers.T5Config(**small | shape | {"decoder_start_token_id": 0} | overrides)
    return transformers.T5ForConditionalGeneration(config)


def make_rows(kind, count, seed=0, lengths=(3, 14)):
    """Returns rows of uneven length. Token labels are uneven too, and some rows have none."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(2, VOCABULARY) for _ in range(rng.randint(*lengths))]
        if kind == "bert":
            labels = rng.randrange(3)
        elif kind == "bert-tokens":
            labels = [rng.choice([0, 1, 2, -100]) for _ in ids]
        elif kind == "t5":
            labels = [rng.randrange(2, VOCABULARY) for _ in range(rng.randint(1, 9))]
        else:
            prompt = rng.randint(0, len(ids))
            labels = [-100] * prompt + ids[prompt:]
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return rows


def collate(rows, side="right", width=0):
    batch = {}
    for key, first in rows[0].items():
        values = [row[key] for row in rows]
        if isinstance(first, list):
            longest = max(width, *map(len, values))
            pads = [[-100 if key == "labels" else 0] * (longest - len(value)) for value in values]
            values = [v + p if side == "right" else p + v for v, p in zip(values, pads, strict=True)]
        batch[key] = torch.tensor(values)
    return batch


def arguments(folder, arguments_class=TrainingArguments, **overrides):
    defaults = {
        "output_dir": str(folder),
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 16,
        "max_steps": 10,
        "optim": "sgd",  # Adam magnifies rounding on gradients near zero
        "learning_rate": 0.1,
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
        "dataloader_pin_memory": False,
    }
    return arguments_class(**defaults | overrides)


def make_trainer(folder, kind="bert", cls=AutoBatchTrainer, rows=None, args=None, model=None, **parts):
    """Returns a Trainer with 71 rows by default, so that every epoch ends in a short batch."""
    return cls(
        model=build_model(kind) if model is None else model,
        args=arguments(folder, **args or {}),
        train_dataset=make_rows(kind, 71) if rows is None else rows,
        **{"data_collator": collate} | parts,
    )


def trained_stock(folder, kind="bert", cls=Trainer, **options):
    trainer = make_trainer(folder, kind, cls, **options)
    trainer.train()
    return trainer


def once(run):
    """Shares the result of `run(folder, ...)` among the tests that pass the same arguments after the folder.

    No test may change that result.
    """
    results = {}

    def shared(folder, *args, **kwargs):
        key = args, frozenset(kwargs.items())
        if key not in results:
            results[key] = run(folder, *args, **kwargs)
        return results[key]

    return shared


def weight_gap(first, second):
    pairs = zip(first.model.state_dict().values(), second.model.state_dict().values(), strict=True)
    return max(float((one.double() - other.double()).abs().max()) for one, other in pairs)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


class OomInjector(TrainerCallback):
    """Raises in every micro-batch for which `too_big(rows, length)` holds, and records all their shapes."""

    def __init__(self, trainer, too_big, phase="forward", message=CUDA_OOM, from_step=0):
        self.too_big, self.phase, self.message, self.from_step = too_big, phase, message, from_step
        self.step = 0
        self.tried = []
        self.raised = 0
        model = trainer.model
        if hasattr(model, "get_input_embeddings"):
            embedding = getattr(model, "encoder", model).get_input_embeddings()
        else:
            embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
        embedding.register_forward_hook(self._watch)
        trainer.add_callback(self)

    def on_step_end(self, args, state, control, **kwargs):
        self.step = state.global_step

    def _watch(self, module, inputs, output):
        if module.training == (self.phase == "evaluation"):
            return
        self.tried.append(tuple(inputs[0].shape))
        if self.step < self.from_step or not self.too_big(*inputs[0].shape):
            return
        if self.phase != "backward":
            self._raise()
        elif output.requires_grad:  # the last to get its gradient, so the others already have theirs
            output.register_hook(self._raise)

    def _raise(self, *_):
        self.raised += 1
        raise RuntimeError(self.message)


def over(most):
    return lambda rows, length: rows > most


def first_times(count):
    left = iter(range(count))
    return lambda rows, length: next(left, None) is not None
