"""Tiny random models with a local tokenizer, seeded rows for every task, and trials made from them."""

import json
import random
from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from orchestrator.config.loader import load_config
from trials import records
from trials.data.loading import load_splits
from trials.spec import BASE_MODEL, Settings, TrialSpec
from trials.tasks import TASK_NAMES, find_task
from trials.training import jobs
from trials.training.callbacks.best_model import save_best
from trials.training.merging import merge_saved
from trials.training.setup.components import built_in_components
from trials.training.setup.trainer import build_trainer

WORDS = [f"w{number}" for number in range(24)]
SPECIAL = ["[PAD]", "[EOS]", "[UNK]", "[CLS]"]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL, *WORDS, "##s", "say"])}
PAD, EOS, UNK, CLS = range(4)
_KIND_OF = {"AutoModelForCausalLM": "gpt2", "AutoModelForSeq2SeqLM": "t5"}
MODEL_OF = {task: _KIND_OF.get(find_task(task).auto_class, "bert") for task in TASK_NAMES}
LORA = "model.lora={rank: 2, alpha: 8}"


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
    """Saves a base model with no dropout."""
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
    """Returns rows of uneven lengths for the task's roles. Some are too long, and the first is empty."""
    rng, (first, *others) = random.Random(seed), find_task(task).roles
    rows = []
    for number in range(count):
        words = [rng.choice(WORDS) + rng.choice(["", "", "s"]) for _ in range(number and rng.randint(1, 11))]
        row = {first.name: _first_cell(first.kind, words, rng)}
        rows.append(row | {role.name: _cell(role.kind, words, rng) for role in others})
    return rows


def _first_cell(kind, words, rng):
    if kind != "conversation":
        return words if kind == "words" else " ".join(words)
    # Every third has two answers. The answers repeat, so that some that are generated match.
    questions = [words] if len(words) % 3 else [words[:1], words[1:]]
    return [
        {"role": role, "content": " ".join(text)}
        for question in questions
        for role, text in (("user", question), ("assistant", WORDS[: rng.randint(1, 3)]))
    ]


def _cell(kind, words, rng):
    match kind:
        case "text":
            return " ".join(words[: len(words) // 2 + 1])
        case "class":
            return ["no", "maybe", "yes"][len(words) % 3]
        case "classes":
            return [name for step, name in enumerate(["even", "third", "fourth"], 2) if not len(words) % step]
        case "reply":
            return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))
        case "number":
            return len(words) / 10 + rng.random() / 100
        case "tags":
            return [["O", "B-thing", "I-thing"][len(word) % 3] for word in words]
    raise ValueError(f"the tests have no cells of the kind {kind}")


def make_spec(folder, task, model, *overrides, train=None, validation=None):
    """Returns a trial of ten SGD steps of 16 rows, with a short batch an epoch. It tests on validation."""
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
    keys = [option.key for option in find_task(task).options]
    if "model.chat_template" in keys:
        config["model"] |= {"chat_template": "plain", "generation": {"max_new_tokens": 3}}
    if "training.predict_with_generate" in keys:
        training["predict_with_generate"] = True
    (folder / "sweep.yaml").write_text(json.dumps(config, indent=1))
    loaded = load_config(folder / "sweep.yaml", overrides)
    splits = load_splits(loaded.data_source({}), find_task(task).roles, folder / "data")
    metric = loaded.config.metric
    return TrialSpec(
        task, loaded.settings({}), splits, metric.name, metric.goal, str(folder), str(folder), loaded.memory()
    )


def scoring_spec(spec, metric, **changes):
    """Returns the spec with which `retrain` scores the trial's saved model."""
    base = spec.settings["model"]
    settings = Settings({**spec.settings, "model": base | {"name": str(spec.model_dir)}, BASE_MODEL: base})
    return replace(spec, settings=settings, metric=metric, **changes)


def make_trainer(spec, max_rows=None):
    """Builds the trial's Trainer. With `max_rows`, a micro-batch of more rows runs out of memory."""
    trainer = build_trainer(spec, built_in_components(spec, for_test=False))

    def squeeze(module, inputs):
        if len(inputs[0]) > max_rows * (2 if spec.task == "preference" else 1):  # A pair is two rows.
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    if max_rows is not None:
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings == len(VOCABULARY):
                module.register_forward_pre_hook(squeeze)
    return trainer


def run(job, spec, **options):
    """Runs a job. As in a sweep, a trial that has trained an adapter is then merged."""
    sent = []
    assert job(spec, sent.append, **options) == records.Ended("completed")
    if job is jobs.train:
        merge_saved(spec)
    return sent


def scores(trainer, task):
    metrics = trainer.evaluate()
    return {name: metrics[f"eval_{name}"] for name in find_task(task).metrics}


def score_all(task, *decoded):
    """Returns each of the task's metrics that is computed from answers and predictions."""
    return {name: metric(*decoded) for name, metric in find_task(task).metrics.items() if metric.statistics}


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def save_as(architecture, folder, tokenizer=None, **config):
    """Saves a tiny random model of any class of transformers. Its config takes those shapes that it knows."""
    torch.manual_seed(0)
    model_class, tokenizer = getattr(transformers, architecture), tokenizer or make_tokenizer("bert")
    shapes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    shapes |= {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "d_inner": 32, "d_head": 8}
    for side in ("encoder", "decoder"):
        shapes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    defaults = model_class.config_class()
    shapes = {name: size for name, size in shapes.items() if hasattr(defaults, name)}
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    ids |= {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id}
    model_class(model_class.config_class(**shapes | ids | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def notices(sent):
    return "\n".join(record.text for record in sent if isinstance(record, records.Notice))


def saved_and_scored(spec):
    """Trains the trial, and returns its Trainer's model, and the saved folder's as a user loads it."""
    trainer = make_trainer(spec)
    trainer.train()
    save_best(trainer, spec, 0.0)
    merge_saved(spec)
    return trainer.model.eval(), find_task(spec.task).from_pretrained(str(spec.model_dir))
