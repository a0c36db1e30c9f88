"""Shrinks any architecture's default config, by the names of its fields."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

import transformers

# The ids from 4 to FIRST_WORD stand for images and the like, which no text holds.
BOS, PAD, EOS, UNKNOWN, FIRST_WORD, VOCABULARY = 0, 1, 2, 3, 64, 128
TOKEN_IDS = {"bos": BOS, "decoder_start": BOS, "cls": BOS, "pad": PAD, "eos": EOS, "sep": EOS}
WIDTH, HEADS, LAYERS = 32, 2, 2

DEPTH = r"(.*_)?(n|num)_(\w+_)?(layers?|blocks)|depth|.*coder_layers|num_.*_per_(stack|block)"
NOT_DEPTH = r".*(every|shared|dense|random|nextn|mtp|window|sparse).*"
HEAD_SIZE = r"(?!mamba|linear).*(head_dim|head_size|dim_head|d_head|d_kv|kv_channels|rotary_dim)"
HIDDEN_SIZE = (
    r".*hidden_size.*|d_model|d_latents|n_embd|dim|lru_width"
    r"|(.*(emb|embed|embedding|embed_proj)|adapter_.*)_(dim|size)"
)
RANDOMNESS = r".*(drop|jitter|noise).*"
# A field is lowered to the value of the first pattern that matches its whole name.
CEILINGS = {
    r".*vocab(_size.*)?": VOCABULARY,
    r"(mamba_n|n_mamba|mamba_num)_heads": 4,
    r"mamba_(d_head|head_?dim)": WIDTH // 2,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(.*_)?(n_head|heads|query_groups)(_per_layer)?": HEADS,
    r"linear_.*head_dim": 8,
    r".*(intermediate|ffn?_|feed_forward|mlp|bottleneck).*(size|dim).*": 2 * WIDTH,
    r"d_ff|dff|dim_ff|d_inner|hidden_dim": 2 * WIDTH,
    r".*(experts?_per_tok(en)?|moe_(top)?k|index_kpool)": 2,
    r".*experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace|num_filters": 1,
    r".*(_rank|lowrank|num_latents|d_state|state_size)": 8,
    # Each kind of layer must come up among the first.
    r".*(sparse_step|layer_period)": 2,
    r".*layer_offset|num_sparse_.*": 1,
    # These are shorter than the longest row, so that it crosses their edges.
    r"sliding_window(_size)?|(attention_)?window(_size)?|local_attention|(mamba_|attention_)?chunk_size": 8,
    r"local_radius|global_block_size|.*attn_chunk_length|index_topk": 8,
    r"(?!original).*max_(\w+_)?position(s|_embeddings)|n_positions|n_ctx|max_seq_len": 1024,
}
# Checkpoints set these, but some default configs leave them empty.
FILLERS = {
    "num_key_value_heads": HEADS,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}
_BLOCK_SPARSE = {"block_size": 2, "num_random_blocks": 1}
_HYBRID = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
# These fields are missing from the default config, or tied to others in ways that their names do not tell.
OVERRIDES: dict[str, dict[str, Any]] = {
    "big_bird": _BLOCK_SPARSE,
    "bigbird_pegasus": _BLOCK_SPARSE,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 6, "n_input_layers": 2, "n_output_layers": 2, "layer_types": None},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 2]}},
    "glm4v_text": {"rope_parameters": _ROPE},
    "glm_image_text": {"rope_parameters": _ROPE},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "kolibri1_1": {"index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in _INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "hash_seed": 0, "attn_layers": ["local", "lsh"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
}


def tiny_configs(model_type: str) -> Iterator[dict[str, Any]]:
    """Yields the fields of ever larger configs, since some models assume their depth or their heads' size."""
    default = transformers.CONFIG_MAPPING[model_type]()
    for keeps_depth, keeps_head_size in product((False, True), repeat=2):
        yield _shrink(default, keeps_depth, keeps_head_size, iter(range(UNKNOWN + 1, FIRST_WORD)))


def _shrink(config: Any, keeps_depth: bool, keeps_head_size: bool, free_ids: Iterator[int]) -> dict:
    fields = config.to_dict()
    head_size = _head_size(fields) if keeps_head_size else WIDTH // HEADS
    ceilings = {} if keeps_head_size else {"qk_(rope|nope)_head_dim|rotary_dim": 8, HEAD_SIZE: head_size}
    ceilings |= CEILINGS | {HIDDEN_SIZE: HEADS * head_size}
    fillers = FILLERS | {"head_dim": head_size}
    small = {"decoder_start_token_id": BOS} if config.is_encoder_decoder else {}
    fields = fields if keeps_depth else _fewer_layers(fields)
    for name, value in fields.items():
        token = re.fullmatch(r"(.*?)(_token_(id|index)|(?<=^...)_index)", name)
        ceiling = _ceiling(name, ceilings)
        is_derived = value is not None and getattr(type(config), name, None) in (None, "auto")
        if name in config.sub_configs and value is not None:
            value = _shrink(getattr(config, name), keeps_depth, keeps_head_size, free_ids)
        elif token:
            value = TOKEN_IDS[token[1]] if token[1] in TOKEN_IDS else value and next(free_ids)
        elif re.fullmatch(RANDOMNESS, name) and type(value) is float:
            value = 0.0
        elif name == "per_layer_config":
            value = {
                layer: {key: _lowered(each, _ceiling(key, ceilings)) for key, each in own.items()}
                for layer, own in value.items()
                if int(layer) < fields["num_hidden_layers"]
            }
        elif name == "vocab_size":
            value = VOCABULARY
        elif is_derived and name not in FILLERS and (ceiling or name.endswith(("_layers", "_ids"))):
            continue  # The config works it out again.
        elif ceiling:
            value = fillers.get(name) if value is None else _lowered(value, ceiling)
        small[name] = value
    return small | OVERRIDES.get(config.model_type, {})


def _ceiling(name: str, ceilings: dict[str, int]) -> int | None:
    return next((most for names, most in ceilings.items() if re.fullmatch(names, name)), None)


def _lowered(value: Any, ceiling: int | None) -> Any:
    if isinstance(value, list | tuple):
        return [_lowered(each, ceiling) for each in value]
    return min(value, ceiling) if ceiling and type(value) is int else value


def _head_size(fields: dict) -> int:
    width, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
    return fields.get("head_dim") or (width // heads if type(width) is type(heads) is int else 64)


def _fewer_layers(fields: dict) -> dict:
    """Keeps the first layers, as many as it takes to have one of each kind, such as local and global."""
    depths = {
        name: value
        for name, value in fields.items()
        if type(value) is int and re.fullmatch(DEPTH, name) and not re.fullmatch(NOT_DEPTH, name)
    }
    by_layer = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list | tuple) and len(value) in depths.values() and len(value) > LAYERS
    }
    kinds = [each for name, each in by_layer.items() if "type" in name or "rope" in name]
    firsts = [each.index(kind) for each in kinds for kind in each if len(set(map(str, each))) <= 4]
    kept = max([LAYERS, *(at + 1 for at in firsts)])
    return (
        fields
        | {name: min(value, kept) for name, value in depths.items()}
        | {name: value[:kept] for name, value in by_layer.items()}
    )
