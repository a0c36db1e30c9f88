"""Generates small seeded datasets that a tiny model can learn, for the example configs."""

import random
from typing import Any

SUBJECTS = ("the waiter", "my sister", "our neighbour", "the teacher", "a tourist", "the driver")
DISHES = ("soup", "bread", "coffee", "salad", "pasta", "cake", "fish", "rice")
OPINIONS = {
    1: ("awful", "terrible", "disgusting"),
    2: ("bland", "poor", "disappointing"),
    3: ("average", "acceptable", "ordinary"),
    4: ("good", "pleasant", "tasty"),
    5: ("superb", "excellent", "wonderful"),
}


def opinion_pairs(rows: int = 1500, seed: int = 0) -> list[dict[str, Any]]:
    """Returns two remarks on one dish, and whether they agree, disagree, or one takes no side."""
    rng = random.Random(seed)
    stars_for = {"agree": [(1, 1), (5, 5)], "disagree": [(1, 5), (5, 1)], "neutral": [(1, 3), (3, 5)]}
    pairs = []
    for _ in range(rows):
        label, dish = rng.choice(list(stars_for)), rng.choice(DISHES)
        text, text_pair = (_remark(rng, dish, stars) for stars in rng.choice(stars_for[label]))
        pairs.append({"text": text, "text_pair": text_pair, "label": label})
    return pairs


def rated_reviews(rows: int = 1000, seed: int = 0) -> list[dict[str, Any]]:
    """Returns one to four remarks, and the mean of their stars, with some noise."""
    rng = random.Random(seed)
    reviews = []
    for _ in range(rows):
        stars = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
        text = " ".join(_remark(rng, rng.choice(DISHES), each) for each in stars)
        reviews.append({"text": text, "label": round(sum(stars) / len(stars) + rng.gauss(0, 0.2), 2)})
    return reviews


def _remark(rng: random.Random, dish: str, stars: int) -> str:
    return f"{rng.choice(SUBJECTS)} found the {dish} {rng.choice(OPINIONS[stars])}."
