"""Decides whether a checkpoint's head goes on with the data's labels, and in which order."""

from typing import Any

MAX_NAMED = 4


def labels_of(config: Any) -> list[str]:
    return [str(name) for _, name in sorted((config.id2label or {}).items())]


def kept_labels(config: Any, labels: list[str]) -> list[str] | None:
    """Returns a name for each of the checkpoint's outputs, or None if its head is for other labels.

    A label that the data has is spelled as there. Case is ignored, unless it tells two labels apart.
    """
    outputs = labels_of(config)
    # Some checkpoints name their labels only in label2id, and others have it the wrong way round.
    by_name = {name: int(at) for name, at in (config.label2id or {}).items() if str(at).isdecimal()}
    for names in (outputs, sorted(by_name, key=by_name.__getitem__)):
        for fold in (str, str.casefold):
            spellings, known = {fold(label): label for label in labels}, [fold(str(name)) for name in names]
            is_one_to_one = len(spellings) == len(labels) and len(set(known)) == len(outputs)
            if is_one_to_one and spellings.keys() <= set(known):
                return [spellings.get(key, str(name)) for key, name in zip(known, names, strict=True)]
    indices = [str(index) for index in range(len(outputs))]
    if set(labels) == set(indices):
        return indices
    # Placeholders say nothing against the data's order.
    return labels if outputs == [f"LABEL_{index}" for index in range(len(labels))] else None


def kept_head_notices(config: Any, kept: list[str], labels: list[str]) -> list[str]:
    """Says what the user could not tell from the data alone."""
    outputs = labels_of(config)
    if others := [name for name in kept if name not in labels]:
        return [
            f"the base model's head is kept, so it may predict labels that the data lacks: {listed(others)}"
        ]
    if pairs := [
        f"{new} as {old}" for new, old in zip(kept, outputs, strict=True) if new.lower() != old.lower()
    ]:
        return [f"the base model's head is kept, and reads the data's label {listed(pairs)}"]
    return []


def listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
