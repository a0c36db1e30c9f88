"""Checks the data and the models that a custom Trainer gets by itself, which the config does not name."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from orchestrator.cluster.first_reads import hash_if_readable
from orchestrator.config.schema.search_space import Params
from orchestrator.preflight.inputs import DATA_FILES, SCRIPTS_DATA
from orchestrator.sweep.reuse.earlier import EarlierTrial
from orchestrator.sweep.reuse.matching import Mismatch
from trials.records import Ended, Evaluated, Started

BuildTrainer = Callable[[Params, int], Started | Ended]  # It takes a trial's params and its tier.

ONLY_SAMPLED = (
    "reused, although the config names no data files, so the script's data was compared only by its size, "
    "a sample of its rows and the files that Python opened"
)
_DATA = "data_fingerprint"


class OwnData:
    """Builds the Trainer once for all the earlier trials that have read the same."""

    def __init__(self, build: BuildTrainer) -> None:
        self._build = build
        self._built: dict[object, Started | Ended] = {}
        self._hash = cache(hash_if_readable)

    def check(self, earlier: EarlierTrial, params: Params) -> None:
        """Raises Mismatch if the Trainer gets anything else today."""
        then = earlier.started
        if is_only_sampled(earlier) and any(each.epoch_size is None for each in earlier.records(Evaluated)):
            raise Mismatch("the script's data is a stream, which cannot be compared")
        key = then.facts.get(_DATA), *sorted(then.reads.items())
        if key not in self._built:
            self._built[key] = self._build(params, earlier.trial.tier)
        if isinstance(now := self._built[key], Ended):
            raise Mismatch(f"the Trainer could not be built to compare its data: {now.reason}")
        for name, version in sorted(earlier.sweeps_reads):
            # A Hub model that is loaded only later is pinned to the earlier commit.
            today = now.reads.get(name) or (self._hash(name) if Path(name).is_absolute() else version)
            if not today.startswith(version):
                raise Mismatch(f"{name} has changed")
        if new := sorted(now.reads.items() - earlier.sweeps_reads):
            raise Mismatch(f"the script now reads {new[0][0]}")
        if any(each.facts.get(_DATA) != now.facts.get(_DATA) for each in earlier.records(Started)):
            raise Mismatch("the script's data has changed")


def is_only_sampled(earlier: EarlierTrial) -> bool:
    """Says whether neither files that the config names nor a hash of all the rows vouch for the data."""
    return not any(each.get(DATA_FILES) or each.get(SCRIPTS_DATA) for each in earlier.conditions)
