"""Names the tags that the entity metrics would misread."""

import re
from collections.abc import Iterator

from trials.data.errors import excerpt
from trials.data.labels.label_set import Labels
from trials.data.table import Origin
from trials.tasks.metrics.entities import OUTSIDE, entities

NUMBER = re.compile(r"-?[0-9]+(\.0+)?")
# These are parts of entities, as in b-PER, PER-B, B.PER and M-PER.
ENTITY_PART = re.compile(r"[BIMES][-_.:/].+|.+[-_.:/][BI]", re.IGNORECASE | re.DOTALL)
SCHEME = "Entities are scored from the tags O, B-KIND and I-KIND, and those of BIOES and BILOU"


def check_tags(labels: Labels, origin: Origin, column: str) -> Iterator[str]:
    """Refuses tags under which tagging nothing scores well, and yields a warning for other unread ones."""
    tags, counts = list(labels.first_places), labels.counts
    unread = [tag for tag in tags if entities([tag]) == {(tag, 0, 0)}]
    if not unread:
        return
    commonest = max(unread, key=counts.__getitem__)
    is_background = OUTSIDE not in counts and counts[commonest] > counts.total() / 2
    are_numbers = all(map(NUMBER.fullmatch, tags))
    parts = [tag for tag in tags if ENTITY_PART.fullmatch(tag)]
    fix = (
        "Name them in data.labels, from id 0 on, as in [O, B-PER, I-PER]." if are_numbers else "Rename them."
    )
    if is_background:
        place, share = labels.first_places[commonest], counts[commonest] / counts.total()
        problem = (
            f"column {column!r} has the tag {excerpt(commonest)} on {share:.0%} of the words, and each "
            f"would count as an entity, so that finding none would score well. {SCHEME}. {fix}"
        )
        if (are_numbers or parts) and not labels.are_given:
            raise origin.error(
                f"{problem} To score them word by word, list them as they are in data.labels.", place
            )
        yield f"{place}: {problem}"
    elif OUTSIDE in counts or parts or (are_numbers and not labels.are_given):
        shown = [tag for tag in unread if tag in parts] or unread
        yield (
            f"{labels.first_places[shown[0]]}: each word with a tag in {excerpt(shown)} is scored as an "
            f"entity of its own. {SCHEME}. {fix}"
        )
