"""Messages, the real templates that TRL ships, and tokenizers whose merges cross a header's end."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CORPUS = ["user assistant system model\n\n\nWhat is two and two? It is four. Say it again. Be brief.\n\n"] * 3
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def system(content):
    return {"role": "system", "content": content}


def user(content, **others):
    return {"role": "user", "content": content, **others}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@cache
def _trained(is_byte_level):
    core = Tokenizer(models.BPE())
    if is_byte_level:
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:  # As SentencePiece does, it puts a space before a text.
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), list(map(chr, range(32, 127)))
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    )
    return core.to_str()


def tokenizer_for(template, eos="</s>", is_byte_level=True):
    """Has the template's tags as tokens. It adds a bos token, which a template's own must not double."""
    core = Tokenizer.from_str(_trained(is_byte_level))
    tags = sorted(set(re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]", template or "")))
    core.add_special_tokens(["<s>", eos, *(tag for tag in tags if "think" not in tag)])
    core.add_tokens([tag for tag in tags if "think" in tag])
    core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", core.token_to_id("<s>"))])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=eos, chat_template=template
    )
