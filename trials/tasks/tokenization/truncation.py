"""Tells what `data.max_length` does to a split's rows."""

from typing import NamedTuple

import numpy

from trials.errors import SettingError


class Lengths(NamedTuple):
    """Holds two numbers for each row of a split, as it was before truncation."""

    whole: numpy.ndarray
    first_learned: numpy.ndarray  # It is the place of that token, or 0 if the row has none.


def truncation_notices(splits: dict[str, Lengths], max_length: int) -> list[str]:
    """Counts the rows that are cut, and those with nothing to learn. Refuses a split of only the latter."""
    cut, unprompted, longest = [], [], max(int(each.whole.max()) for each in splits.values())
    advice = f"The longest row has {longest:,} tokens"
    for name, (whole, first) in splits.items():
        emptied, of_all = int((first >= max_length).sum()), f"of {len(whole):,} {name} rows"
        if not first.any():
            raise SettingError("data", f"no {name} row has a prompt before its answer. Add the user's turns")
        if emptied == numpy.count_nonzero(first):
            problem = f"at {max_length:,} tokens, every {name} row ends before its answer. Raise it. {advice}"
            raise SettingError("data.max_length", problem)
        if count := int((whole > max_length).sum()):
            cut.append(f"{count:,} {of_all} ({emptied:,} left with nothing to learn)")
        if count := int((first == 0).sum()):
            unprompted.append(f"{count:,} {of_all}")
    found = [f"data.max_length: {max_length:,} truncates {', '.join(cut)}. {advice}"] * bool(cut)
    if unprompted:
        found.append(f"{', '.join(unprompted)} have nothing to learn, as no prompt comes before their answer")
    return [". ".join(found)] if found else []


class PairLengths(NamedTuple):
    """Holds two numbers for each pair of replies."""

    whole: numpy.ndarray  # It is the length of the prompt and the longer reply, before truncation.
    differs: numpy.ndarray  # It is 1 if the replies still differ after it.


def pair_truncation_notices(splits: dict[str, PairLengths], max_length: int) -> list[str]:
    """Counts the pairs that are cut, and those that this makes alike. Refuses a split of only like ones."""
    cut, advice = [], f"The longest row has {max(int(each.whole.max()) for each in splits.values()):,} tokens"
    for name, (whole, differs) in splits.items():
        is_cut = whole > max_length
        if not differs.any() and is_cut.any():
            problem = f"at {max_length:,} tokens, the two replies of every {name} row are alike. Raise it"
            raise SettingError("data.max_length", f"{problem}. {advice}")
        if not differs.any():
            raise SettingError("data", f"the two replies of every {name} row are alike. Check data.columns")
        if is_cut.any():
            emptied = f"{int((differs[is_cut] == 0).sum()):,} left with nothing to learn"
            cut.append(f"{int(is_cut.sum()):,} of {len(whole):,} {name} rows ({emptied})")
    return [f"data.max_length: {max_length:,} truncates {', '.join(cut)}. {advice}"] * bool(cut)
