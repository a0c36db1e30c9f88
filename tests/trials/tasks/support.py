"""Tiny random models with a local tokenizer, seeded rows for every task, and trials made from them."""

import json
import random
from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from orchestrator.config.loader import load_config
from trials.data.loading import load_splits
from trials.spec import Settings, TrialSpec
from trials.tasks import find_task
from trials.training.setup.components import built_in_components
from trials.training.setup.trainer import build_trainer

WORDS = [f"w{number}" for number in range(24)]
SPECIAL = ["[PAD]", "[EOS]", "[UNK]", "[CLS]"]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL, *WORDS, "##s", "say"])}
PAD, EOS, UNK, CLS = range(4)
MODEL_OF = {"causal-lm": "gpt2", "seq2seq": "t5"}  # and else BERT


def make_tokenizer(kind):
    """With each family's habits: GPT-2 has no pad and adds nothing, and T5 adds an eos."""
    core = Tokenizer(models.WordPiece(VOCABULARY, unk_token="[UNK]"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    options = {"eos_token": "[EOS]", "unk_token": "[UNK]"} | (
        {} if kind == "gpt2" else {"pad_token": "[PAD]"}
    )
    single = {"bert": "[CLS] $A [EOS]", "t5": "$A [EOS]", "gpt2": "$A", "llama": "[CLS] $A"}[kind]
    core.post_processor = processors.TemplateProcessing(
        single, f"{single} $B:1 [EOS]:1", [("[CLS]", CLS), ("[EOS]", EOS)]
    )
    if kind == "bert":
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    if kind in ("bert", "llama"):
        options["bos_token"] = "[CLS]"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **options)


def save_model(kind, folder, vocab_size=None):
    """A base model with no dropout."""
    torch.manual_seed(0)
    shared = {"vocab_size": vocab_size or len(VOCABULARY), "eos_token_id": EOS}
    layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "bert":
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
        model = transformers.BertModel(
            transformers.BertConfig(**shared, **layers, **rates, intermediate_size=32)
        )
    elif kind == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "bos_token_id": EOS}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shared, **shape, **rates))
    elif kind == "llama":
        config = transformers.LlamaConfig(**shared, **layers, intermediate_size=32, bos_token_id=CLS)
        model = transformers.LlamaForCausalLM(config)
    else:
        shape = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        config = transformers.T5Config(**shared, **shape, decoder_start_token_id=PAD)
        model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(folder)
    make_tokenizer(kind).save_pretrained(folder)
    return folder


def make_rows(task, count, seed):
    """Of uneven lengths. Some are too long, and the first is empty."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        words = [
            draw.choice(WORDS) + draw.choice(["", "", "s"]) for _ in range(number and draw.randint(1, 11))
        ]
        row = {"text": " ".join(words)}
        half = " ".join(words[: len(words) // 2 + 1])
        if task == "text-classification":
            row |= {"text_pair": half, "label": ["no", "maybe", "yes"][len(words) % 3]}
        elif task == "text-regression":
            row |= {"label": len(words) / 10 + draw.random() / 100}
        elif task == "token-classification":
            row = {"tokens": words, "tags": [["O", "B-thing", "I-thing"][len(word) % 3] for word in words]}
        else:
            row["text_pair" if task == "dual-encoder" else "target"] = half
        rows.append(row)
    return rows


def make_spec(folder, task, model, *overrides, train=None, validation=None):
    """Ten SGD steps of 16 rows, with a short batch in each epoch. The test rows are the validation rows."""
    folder.mkdir(exist_ok=True)
    data = {"train": train or make_rows(task, 39, 0), "validation": validation or make_rows(task, 21, 1)}
    for name, rows in data.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"train": "train.jsonl", "validation": "validation.jsonl", "test": "validation.jsonl"}
    training = {
        "batch_size": 16,
        "max_steps": 10,
        "optim": "sgd",
        "learning_rate": 0.1,
        "eval_strategy": "no",
    }
    config = {"task": task, "model": {"name": str(model)}, "training": training, "parameters": {}}
    config["data"] = {"files": files, "max_length": 12} | (
        {"max_target_length": 6} if task == "seq2seq" else {}
    )
    (folder / "sweep.yaml").write_text(json.dumps(config, indent=1))
    loaded = load_config(folder / "sweep.yaml", overrides)
    splits = load_splits(loaded.data_source({}), find_task(task).roles, folder / "data")
    metric = loaded.config.metric
    return TrialSpec(
        task, loaded.settings({}), splits, metric.name, metric.goal, str(folder), str(folder), loaded.memory()
    )


def scoring_spec(spec, metric, **changes):
    """Returns the spec with which `retrain` scores the trial's saved model."""
    settings = Settings({**spec.settings, "model": spec.settings["model"] | {"name": str(spec.model_dir)}})
    return replace(spec, settings=settings, metric=metric, **changes)


def make_trainer(spec, max_rows=None):
    """With `most_rows`, a pass of more rows runs out of memory."""
    trainer = build_trainer(spec, built_in_components(spec, for_test=False))

    def squeeze(module, inputs):
        if len(inputs[0]) > max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    if max_rows is not None:
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings == len(VOCABULARY):
                module.register_forward_pre_hook(squeeze)
    return trainer


def scores(trainer, task):
    metrics = trainer.evaluate()
    return {name: metrics[f"eval_{name}"] for name in find_task(task).metrics}


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
