"""Provides tiny random models, texts for them, and injected out-of-memory errors."""

import random
from contextlib import contextmanager

import torch
import transformers

from tests.trials.tasks.support import CLS, EOS, PAD, VOCABULARY, WORDS, make_tokenizer

_SHARED = {"vocab_size": len(VOCABULARY), "eos_token_id": EOS, "initializer_range": 0.5}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_BART = {
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
_CONFIGS = {
    "bert": _LAYERS | {"pad_token_id": PAD},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": EOS},
    "mistral": _LAYERS | {"num_key_value_heads": 1, "sliding_window": 4, "pad_token_id": PAD},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "pad_token_id": PAD},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "initializer_factor": 3.0}
    | {"decoder_start_token_id": PAD},
    "bart": _BART
    | {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.5, "forced_eos_token_id": None}
    | {"pad_token_id": PAD, "decoder_start_token_id": CLS},
}
_AUTO = {"t5": "Seq2SeqLM", "bart": "Seq2SeqLM"}


def make_model(kind, head=None, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SHARED | _CONFIGS[kind] | changes)
    name = "AutoModel" if head == "" else f"AutoModelFor{head or _AUTO.get(kind, 'CausalLM')}"
    return getattr(transformers, name).from_config(config).eval()


def make_texts(count, longest=12):
    rng = random.Random(count)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def make_prompts(model, count=5):
    tokenizer = make_tokenizer("t5" if model.config.is_encoder_decoder else "llama")
    side = "right" if model.config.is_encoder_decoder else "left"
    return dict(tokenizer(make_texts(count, 7), padding=True, padding_side=side, return_tensors="pt"))


def save_for(task, folder):
    """Saves a model with the task's head, as the Hub would have it."""
    kind, head, labels = {
        "text-classification": ("bert", "SequenceClassification", ["no", "=maybe", "yes"]),
        "text-regression": ("bert", "SequenceClassification", ["score"]),
        "token-classification": ("bert", "TokenClassification", ["O", "B-thing", "I-thing"]),
        "causal-lm": ("gpt2", None, None),
        "seq2seq": ("t5", None, None),
        "dual-encoder": ("bert", "", None),
    }[task]
    model = make_model(kind, head, **({"id2label": dict(enumerate(labels))} if labels else {}))
    model.save_pretrained(folder)
    make_tokenizer(kind).save_pretrained(folder)
    return folder


def weight_bytes(model):
    return sum(each.nbytes for each in [*model.parameters(), *model.buffers()])


@contextmanager
def injected_ooms(model, fits, message="CUDA out of memory. Tried to allocate 2.00 GiB"):
    """Fails each forward pass for which `fits(rows, tokens)` is false, late, when the cache is half written.

    It yields the size of each micro-batch that was tried, negative if it failed.
    """
    sizes = []

    def inject(module, arguments):
        rows, tokens = arguments[0].shape[:2]
        is_fitting = fits(rows, tokens)
        sizes.append(rows if is_fitting else -rows)
        if not is_fitting:
            raise RuntimeError(message)

    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    norms = [module for module in decoder.modules() if type(module).__name__.endswith("Norm")]
    with norms[-1].register_forward_pre_hook(inject):
        yield sizes


def assert_same(found, wanted):
    """Asserts equality up to rounding, in any nesting."""
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        for key in wanted:
            assert_same(found[key], wanted[key])
    elif isinstance(wanted, list | tuple):
        assert isinstance(found, list | tuple)
        for one, other in zip(found, wanted, strict=True):
            assert_same(one, other)
    elif isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    elif isinstance(wanted, str | int | None):
        assert found == wanted
    else:
        assert abs(found - wanted) < 1e-4
