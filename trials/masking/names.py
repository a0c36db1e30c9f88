"""Tells from the words of a key, and the look of its value, whether the value is a secret."""

import re
from enum import IntEnum
from functools import lru_cache

MASK = "***"
CHECKSUM = re.compile(r" #[0-9a-f]{6}\Z")  # It ends a masked value that must be told from another.
MAX_NAME_LENGTH = 200  # Only the end of a longer name is read,
MAX_VALUE_LENGTH = 256  # and only the start of a longer value.
KNOWN_KEY = re.compile(
    r"(?<![\w-])(?:(?:hf_(?:oauth_)?|gh[pousr]_)[A-Za-z0-9]{30}|github_pat_\w{30}|glpat-[\w-]{20}"
    r"|sk-(?=[a-z0-9-]{0,20}[A-Z]|[a-f0-9]{30})[\w-]{30}|xox[abps]-[\w-]{20}|A[KS]IA[A-Z0-9]{16})[\w-]*+"
)

# A name is read with its words run together, so that every spelling is the same.
_PASSWORD = re.compile(
    r"(pass(word|wd|phrase|code|key)|pwd|(db|pg|user|admin|root|smtp|ftp|proxy|redis)(pass|pw))s?$"
)
_CREDENTIAL = re.compile(
    r"(secrets?|credentials?|creds|authorization|bearer|jwt|cookies?|webhook(ur[il])?"
    r"|accesskeyid|secretid|accesssignature"
    r"|(api|access|secret|private|account|auth|client|app|license|licence|subscription|encryption|signing"
    r"|master|ssh|sas|hf|wandb|openai)keys?"
    r"|(hf|hub|huggingface|auth|access|api|session|bearer|refresh|security|secret|private|service|sas|jwt"
    r"|github|gitlab|wandb|slack|vault|tracking|databricks)tokens?)$"
)
_IN_A_QUERY = re.compile(r"^(sig|pass|pw)$|signature$")
_SECRET_INSIDE = re.compile(r"passw|secret|credential|(api|access|private)key|(hf|hub|auth|access|api)token")
_ANY_STEM = re.compile(r"pass|pw|secret|cred|auth|bearer|jwt|cookie|webhook|sig|key|token|pat|code")
_SUFFIX = re.compile(
    r"(?i)(?<=.)(value|prod|production|dev|staging|test|read|write|header|admin|backup|old|new|[_-]r[ow])$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These say something about a secret, or where it is.
_ABOUT_A_SECRET = re.compile(
    r"(name|id|file|path|dir|env|var|variable|ref|arn|type|mode|policy|format|version|column|field|label"
    r"|host|addr|model|dataset|data|task|template|prompt|pattern)s?$"
)
_OF_A_TOKENIZER = re.compile(r"(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|image|max|min)token")
_OF_DATA = re.compile(r"(cache|object|s|data|dataset|file|run|model|public|sort|partition|primary)key")
# The names inside these are the data's own, such as a class called PASSWORD.
_NAMED_BY_DATA = re.compile(r"(^|\.)(label2id|columns|class_weights)\.")
_GROUP_OF_SECRETS = re.compile(r"(?i)(^|\.)(secrets|credentials|passwords|api[_-]?keys)\.")
_GROUP_OF_KEYS = re.compile(r"(?i)(^|\.)(tokens?|keys)\.[^.]*$")
_NO_VALUE = ("", MASK, "true", "false", "none", "null")
_VARIABLE = re.compile(r"\$\{\w+\}")
_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_CHANGE_OF_KIND = re.compile(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z](?![a-z]{2})")  # but not to a capitalised word
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PLAIN = re.compile(r"[A-Za-z]{1,15}|[-+]?[0-9.]{1,11}")


class Secrecy(IntEnum):
    NONE = 0
    # It is masked, but may be an ordinary setting, as `token: first` is. So it may be swept.
    POSSIBLE = 1
    CERTAIN = 2


def secrecy(key: str, value: object, in_query: bool = False) -> Secrecy:
    """Judges one value by its dotted key. In a URI's query, a few more names are those of secrets."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return Secrecy.NONE
    text = str(value)[:MAX_VALUE_LENGTH]
    if not may_name_a_secret(key) or text.lower() in _NO_VALUE or _VARIABLE.fullmatch(text):
        return Secrecy.NONE
    words, last = _words(key[-MAX_NAME_LENGTH:])
    joined, own = "".join(words), "".join(last)
    if joined.endswith("pwd") and text.startswith("/"):  # It is the working folder.
        return Secrecy.NONE
    if own.endswith("token") and text.startswith(("<", "[")):  # It is a vocabulary's.
        return Secrecy.NONE
    if not isinstance(value, str) and own.endswith("s") and not own.endswith("pass"):  # It counts them.
        return Secrecy.NONE
    if _PASSWORD.search(joined) or (in_query and _IN_A_QUERY.search(own)):
        return Secrecy.CERTAIN
    if _CREDENTIAL.search(joined):
        is_common_noun = len(last) == 1 and own.startswith(("secret", "cookie")) and "key" not in own
        return Secrecy.POSSIBLE if is_common_noun and is_plain(text) else Secrecy.CERTAIN
    if own.endswith("token"):
        return _of_a_token(key, last, text)
    is_one_word = not (is_plain(text) or re.search(r"^[/~.]|://|\s", text))
    if is_one_word and _SECRET_INSIDE.search(own) and not _ABOUT_A_SECRET.search(own):
        return Secrecy.POSSIBLE
    is_key = own.endswith(("key", "keys", "tokens")) and not _OF_DATA.fullmatch("".join(last[-2:]))
    is_key = is_key or bool(_GROUP_OF_KEYS.search(key[-MAX_NAME_LENGTH:]))
    if (is_key or last[-1:] == ("pat",) or (in_query and own == "code")) and looks_random(text):
        return Secrecy.POSSIBLE
    is_login = last[-1:] in (("pass",), ("auth",)) and re.search(r"[^A-Za-z_ -]", text)
    is_possible = (is_login or _GROUP_OF_SECRETS.search(key[-MAX_NAME_LENGTH:])) and not is_plain(text)
    return Secrecy.POSSIBLE if is_possible else Secrecy.NONE


def has_checksum(value: object) -> bool:
    return isinstance(value, str) and MASK in value and bool(CHECKSUM.search(value))


def may_name_a_secret(key: str) -> bool:
    return _has_a_stem(key[-MAX_NAME_LENGTH:])


def is_plain(text: str) -> bool:
    """Says whether it is a word or a number that other text may hold by chance."""
    return len(text) < 6 or bool(_PLAIN.fullmatch(text))


def is_wordlike(text: str) -> bool:
    """Says whether it has only plain words and numbers, as a name, a label or a path may."""
    return all(map(is_plain, re.findall(r"[A-Za-z0-9]+", text)))


def looks_random(text: str) -> bool:
    """Says whether it looks generated, unlike a name, a path or a sentence."""
    text = text[:MAX_VALUE_LENGTH]
    if text.startswith(("/", ".", "~")) or not re.fullmatch(r"[\w+/=.~-]+", text):
        return False
    return bool(_UUID.fullmatch(text)) or any(
        len(_CHANGE_OF_KIND.findall(run)) > 1 for run in _RUN.findall(text)
    )


def _of_a_token(key: str, words: tuple[str, ...], text: str) -> Secrecy:
    """Tells a credential from a token of a vocabulary, such as `eos`, or its id."""
    if looks_random(text):
        return Secrecy.CERTAIN
    is_id = text.lstrip("-").isdecimal() and len(text) < 7
    if is_id or _OF_A_TOKENIZER.fullmatch("".join(words[-2:])):
        return Secrecy.NONE
    is_bare = words == ("token",) or key.rpartition(".")[2].isupper()
    is_long = len(text) >= 8 and not is_plain(text) and re.fullmatch(r"[!-~]*[^:\s]", text)
    return Secrecy.POSSIBLE if is_bare or is_long else Secrecy.NONE


@lru_cache(4096)
def _has_a_stem(key: str) -> bool:
    return bool(_ANY_STEM.search(key.lower())) and not _NAMED_BY_DATA.search(key)


@lru_cache(4096)
def _words(key: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the words of the whole key and of its last name, without a suffix such as `prod`."""
    outer, _, name = key.rpartition(".")
    last = [word.lower() for word in _WORD.findall(_SUFFIX.sub("", name))]
    return (*map(str.lower, _WORD.findall(outer)), *last), tuple(last)
