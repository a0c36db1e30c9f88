"""Makes the quickstart's data: support tickets in six queues, some mislabelled and a few very long."""

import random

TOPICS = {
    "billing": "invoice charge refund receipt payment fee bill price discount tax",
    "delivery": "parcel courier shipment package address tracking truck driver box warehouse",
    "account": "password login username profile email settings verification code identity lock",
    "hardware": "screen battery keyboard cable charger speaker camera button fan lid",
    "network": "router signal wifi connection modem bandwidth antenna outage speed wireless",
    "travel": "flight hotel booking ticket luggage seat passport airport train reservation",
}
TROUBLES = ["is wrong", "is missing", "has changed", "needs a look", "still worries me", "keeps failing"]
ASIDES = ["is fine", "was sorted out", "is no problem", "looks good now"]
FILLERS = ["hello", "please help", "thank you", "I wrote last week", "it is urgent", "sorry to bother you"]
MISLABELLED = 0.04
WITH_PASTED_LOG = 0.02
PASTED_LOG = " . " + "request sent , no reply yet . " * 80


def load(rows: int = 1500, seed: int = 0) -> dict[str, list[dict[str, str]]]:
    rng = random.Random(seed)
    sizes = {"train": rows, "validation": 300, "test": 300}
    tickets: dict[str, str] = {}
    while len(tickets) < sum(sizes.values()):
        tickets.update([_ticket(rng)])
    left = iter(tickets.items())
    return {
        name: [dict(zip(("text", "label"), next(left), strict=True)) for _ in range(size)]
        for name, size in sizes.items()
    }


def _ticket(rng: random.Random) -> tuple[str, str]:
    """The queue is that of the thing in trouble, and not of the one that is fine."""
    queue, other = rng.sample(list(TOPICS), 2)
    parts = [f"my {rng.choice(TOPICS[queue].split())} {rng.choice(TROUBLES)}"]
    if rng.random() < 0.4:
        parts.append(f"the {rng.choice(TOPICS[other].split())} {rng.choice(ASIDES)}")
    parts += rng.sample(FILLERS, rng.randint(1, 4))
    rng.shuffle(parts)
    text = ", ".join(parts) + (PASTED_LOG if rng.random() < WITH_PASTED_LOG else "")
    return text, other if rng.random() < MISLABELLED else queue
