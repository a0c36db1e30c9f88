"""Masks the values that are known to be secrets, wherever a text quotes them."""

import re
from collections.abc import Iterable

from trials.masking.names import MASK, is_plain
from trials.masking.places import secret_spans, with_masks

MIN_LENGTH = 6  # A shorter value would be found in ordinary words and numbers.
_AFTER_A_NAME = r"""((?i:pass|pwd|secret|token|key)\w{0,16}+['"]?(?:[=:] ?|, | )['"]?)"""


class Secrets:
    """Holds the texts to mask. How widely each is masked depends on how likely it is to occur by chance."""

    def __init__(self, texts: Iterable[str] = (), public: Iterable[str] = ()) -> None:
        """Those of the texts in `public` are ordinary words too, such as a password that is `mlflow`."""
        self.texts, self.public = frozenset(texts) - {"", MASK}, frozenset(public)
        ordered = sorted(self.texts, key=lambda text: (-len(text), text))  # One may hold another.
        self.distinct = [text for text in ordered if not is_plain(text) and text not in self.public]
        self._plain = [text for text in ordered if is_plain(text) or text in self.public]

    def __or__(self, other: "Secrets") -> "Secrets":
        return Secrets(self.texts | other.texts, self.public | other.public)

    def mask(self, text: str) -> str:
        """Masks a message or a log: the known values, and whatever its place shows to be a secret."""
        text = self.mask_distinct(text)
        for plain in self._plain:
            if plain in text:
                is_own_word = len(plain) >= MIN_LENGTH and plain not in self.public
                before = r"((?<![^\W_])(?<!\d\.))" if is_own_word else _AFTER_A_NAME
                text = re.sub(rf"{before}{re.escape(plain)}(?![^\W_]|\.\d)", rf"\1{MASK}", text)
        return with_masks(text, secret_spans(text))

    def mask_distinct(self, text: str) -> str:
        """Masks only the values that are unlikely to be there by chance, so it is safe on settings."""
        for secret in self.distinct:
            text = text.replace(secret, MASK)
        return text


_current = Secrets()


def current() -> Secrets:
    """Returns the secrets of the config or the job that this process runs."""
    return _current


def use(secrets: Secrets) -> None:
    global _current
    _current = secrets
