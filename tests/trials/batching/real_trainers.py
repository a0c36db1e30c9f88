"""Builds tiny versions of the field's own trainers, models and collators, on examples of uneven length.

Each builder returns the Trainer's class and its keyword arguments. Under `args` are the class of the
arguments and the fields that differ from the tests' own.
"""

import copy
import random
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from tests.trials.batching.support import VOCABULARY, build_model

BATCH_SIZE = 8
# The second batch of an epoch is short. Evaluation is one batch, whose loss Trainer does not average again.
TRAINING_EXAMPLES, EVALUATION_EXAMPLES = 13, 8
IMAGE, VISION_START, VISION_END = 4, 5, 6
FIRST_WORD = 8
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = LAYERS | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
NO_DROPOUT = {"attention_dropout": 0.0, "activation_dropout": 0.0}


def tokenizer():
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
    words = [*special.values(), *(f"w{at}" for at in range(len(special), VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def ids(shortest, longest):
    return [random.randrange(FIRST_WORD, VOCABULARY) for _ in range(random.randint(shortest, longest))]


def text(shortest, longest):
    return "".join(f" w{each}" for each in ids(shortest, longest))


def data(make_example, convert=list, count=TRAINING_EXAMPLES):
    counts = {"train_dataset": count, "eval_dataset": EVALUATION_EXAMPLES}
    return {name: convert([make_example() for _ in range(size)]) for name, size in counts.items()}


def collate(examples, packed=()):
    """Pads on the right, but joins the inputs named in `packed` along their first axis."""
    batch = {}
    for name in examples[0]:
        values = [torch.as_tensor(each[name]) for each in examples]
        padding = -100 if name == "labels" else 0
        batch[name] = torch.cat(values) if name in packed else pad_sequence(values, True, padding)
    return batch


def sft(padding_free=False):
    import trl
    from datasets import Dataset

    fields = {"bf16": False, "gradient_checkpointing": False, "padding_free": padding_free}
    return trl.SFTTrainer, {
        "model": build_model("llama", eos_token_id=1, bos_token_id=None),
        "args": (trl.SFTConfig, fields | {"max_length": None}),
        "processing_class": tokenizer(),
        **data(lambda: {"prompt": text(1, 8), "completion": text(1, 20)}, Dataset.from_list),
    }


def dpo(count=TRAINING_EXAMPLES, **fields):
    """Keeps TRL's default of activation checkpointing. Its batch has two rows for each example."""
    import trl
    from datasets import Dataset

    def pair():
        return {"prompt": text(1, 8), "chosen": text(1, 14), "rejected": text(1, 14)}

    model = build_model("llama", eos_token_id=1, bos_token_id=None)
    return trl.DPOTrainer, {
        "model": model,
        "ref_model": copy.deepcopy(model),
        "args": (trl.DPOConfig, {"bf16": False, "beta": 0.5} | fields),
        "processing_class": tokenizer(),
        **data(pair, Dataset.from_list, count),
    }


def kto():
    import trl
    from datasets import Dataset

    def judged():
        return {"prompt": text(1, 8), "completion": text(1, 14), "label": random.random() < 0.5}

    model = build_model("llama", eos_token_id=1, bos_token_id=None)
    return trl.KTOTrainer, {
        "model": model,
        "ref_model": copy.deepcopy(model),
        "args": (trl.KTOConfig, {"bf16": False}),
        "processing_class": tokenizer(),
        **data(judged, Dataset.from_list),
    }


def ones_in(completions, **_):
    return [float(each.count("1")) for each in completions]


def grpo():
    """Its loss takes only whole groups of three examples, and it keeps a `_step` and a count of tokens."""
    import trl
    from datasets import Dataset

    fields = {"bf16": False, "gradient_checkpointing": False, "max_completion_length": 3}
    return trl.GRPOTrainer, {
        "model": build_model("llama", eos_token_id=1, bos_token_id=None),
        "reward_funcs": ones_in,
        "args": (trl.GRPOConfig, fields | {"num_generations": 3}),
        "processing_class": tokenizer(),
        "train_dataset": Dataset.from_list([{"prompt": text(1, 8)} for _ in range(TRAINING_EXAMPLES)]),
    }


def answering(prompt):
    answer = ids(2, 12)
    tokens = prompt + answer
    return {"input_ids": tokens, "attention_mask": [1] * len(tokens), "labels": [-100] * len(prompt) + answer}


def qwen2_vl():
    """Packs the patches of images of three sizes into one tensor."""

    def example():
        height, width = random.choice([(2, 2), (2, 4), (4, 4)])
        row = answering([VISION_START, *[IMAGE] * (height * width // 4), VISION_END])
        return row | {
            "mm_token_type_ids": [int(each == IMAGE) for each in row["input_ids"]],
            "pixel_values": torch.randn(height * width, 12),
            "image_grid_thw": [[1, height, width]],
        }

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    patches = {"patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 1}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"num_key_value_heads": 2, "rope_parameters": rope},
        vision_config=patches | {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2},
        image_token_id=IMAGE,
        video_token_id=7,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )
    return transformers.Trainer, {
        "model": transformers.Qwen2VLForConditionalGeneration(config),
        "data_collator": partial(collate, packed=("pixel_values", "image_grid_thw")),
        **data(example),
    }


def llava():
    """Gives an example one or two images, of four patches each."""

    def example():
        images = random.randint(1, 2)
        return answering([IMAGE] * 4 * images) | {"pixel_values": torch.randn(images, 3, 8, 8)}

    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**TEXT),
        vision_config=transformers.CLIPVisionConfig(**LAYERS, image_size=8, patch_size=4),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
        keys_to_ignore_at_inference=["cache", "image_outputs"],  # The stock Trainer cannot gather them.
    )
    return transformers.Trainer, {
        "model": transformers.LlavaForConditionalGeneration(config),
        "data_collator": partial(collate, packed=("pixel_values",)),
        **data(example),
    }


def masked_lm(seed=None):
    """Draws its masks from torch's global generator, or with a seed from one of its own."""
    config = transformers.BertConfig(**TEXT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3, seed=seed)
    return transformers.Trainer, {
        "model": transformers.BertForMaskedLM(config),
        "data_collator": collator,
        **data(lambda: {"input_ids": ids(3, 28)}),
    }


def wav2vec2(is_random=False, norm="layer", reduction="mean"):
    """With `is_random`, it has SpecAugment and layer drop. A group norm also reads the padding."""

    def example():
        samples = random.randint(200, 600)
        return {"input_values": torch.randn(samples), "attention_mask": [1] * samples, "labels": ids(1, 5)}

    config = transformers.Wav2Vec2Config(
        **TEXT | NO_DROPOUT | {"num_hidden_layers": 2, "hidden_dropout": 0.0, "final_dropout": 0.0},
        conv_dim=(8, 8),
        conv_kernel=(8, 4),
        conv_stride=(4, 4),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm=norm,
        do_stable_layer_norm=norm == "layer",
        ctc_loss_reduction=reduction,
        mask_time_prob=0.3 * is_random,
        mask_time_length=2,
        layerdrop=0.3 * is_random,
    )
    return transformers.Trainer, {
        "model": transformers.Wav2Vec2ForCTC(config),
        "args": (transformers.TrainingArguments, {"learning_rate": 1e-3 if reduction == "mean" else 1e-4}),
        "data_collator": collate,
        **data(example),
    }


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{name: value for name, value in TEXT.items() if name not in LAYERS},
        d_model=16,
        num_mel_bins=8,
        max_source_positions=12,
        max_target_positions=32,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    return transformers.Trainer, {
        "model": transformers.WhisperForConditionalGeneration(config),
        "data_collator": collate,
        **data(lambda: {"input_features": torch.randn(8, 24), "labels": ids(2, 20)}),
    }


BUILDERS = {
    "sft": sft,
    "sft-padding-free": partial(sft, padding_free=True),
    "dpo": dpo,
    "qwen2-vl": qwen2_vl,
    "llava": llava,
    "masked-lm": masked_lm,
    "masked-lm-seeded": partial(masked_lm, seed=5),
    "wav2vec2": wav2vec2,
    "wav2vec2-summed-group-norm": partial(wav2vec2, norm="group", reduction="sum"),
    "whisper": whisper,
}
