"""Scores the champion as it was trained to work, on the challenger's test data and by the same metric."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.retraining.custom import evidence
from orchestrator.retraining.custom.settings import Differences, Key, listed
from orchestrator.retraining.decision import CHAMPION, CannotScore
from trials.scoring.evaluation import Evaluation

START_AFRESH = "To start without it, delete its alias in MLflow, or give this model another retrain.model"


class Misfit(Exception):
    """Says that the script fails with these settings, or makes another model or other test data of them."""


@dataclass(frozen=True)
class Champion:
    score: Callable[[dict[str, Any]], Evaluation]  # It runs today's script with these settings.
    registered: Evaluation
    differences: Differences
    has_other_code: bool

    def rebuilt(self, challenger: Evaluation | None) -> tuple[Evaluation, list[Key]]:
        """Returns its evaluation with the most of its own settings that work, and the keys of those."""
        problems = []
        for kept in self.differences.candidates():
            try:
                found = self._checked(kept)
            except Misfit as error:
                problems.append(str(error))
                continue
            is_todays = self.differences.swept.issuperset(kept)
            if challenger is None or is_todays or evidence.are_same_examples(challenger.test, found.test):
                return found, kept
            problems.append("it is not seen to get the challenger's test examples")
        problem = problems[0]
        if fixed := [key for key in self.differences.own if key not in self.differences.swept]:
            problem = f"with its own {listed(fixed)}: {problem}. With today's: {problems[-1]}"
        raise CannotScore(CHAMPION, f"{problem}. {START_AFRESH}")

    def against(self, challenger: Evaluation, metric: str) -> tuple[Evaluation, list[str]]:
        """Returns its evaluation, and what a reader of the comparison must know."""
        found, kept = self.rebuilt(challenger)
        notes = []
        if changed := [key for key in self.differences.own if key not in kept]:
            notes.append(f"the champion was scored with today's {listed(changed)}")
        # A loss's margin or weights may be swept. Any other metric is the same for all of a sweep's trials.
        is_loss = "loss" in metric or "perplexity" in metric
        shared = [key for key in kept if is_loss or key not in self.differences.swept]
        for keys in [shared, *([key] for key in shared if len(shared) > 1)]:
            if (fewer := [key for key in kept if key not in keys]) != kept:
                with suppress(Misfit):
                    if _is_same_model(found, other := self._checked(fewer)):
                        found, kept = other, fewer
        if kept:
            notes.append(f"the champion was scored with its own {listed(kept)}")
        return found, notes + self._doubts(challenger, found, bool(kept), bool(changed))

    def _checked(self, kept: list[Key]) -> Evaluation:
        found = self.score(self.differences.settings(kept))
        is_changed = self.has_other_code or len(kept) < len(self.differences.own)
        if problem := evidence.misfit(self.registered, found, is_changed):
            raise Misfit(problem)
        return found

    def _doubts(
        self, challenger: Evaluation, found: Evaluation, has_own: bool, has_todays: bool
    ) -> list[str]:
        then, is_seen = self.registered, challenger.test is not None and found.test is not None
        is_same_data = evidence.are_same_examples(challenger.test, found.test)
        is_unproven = evidence.have_same_outputs(then, found) is None
        doubts = {
            "the two models got other test examples": is_seen and not is_same_data,
            "whether the two got the same test examples could not be checked": has_own and not is_seen,
            "the champion has trained on some of these examples, so its score may be too good": (
                evidence.has_trained_on_test_data(then, found)
            ),
            "whether the champion still computes what it did could not be checked": (
                is_unproven and (self.has_other_code or has_todays)
            ),
        }
        return [text for text, holds in doubts.items() if holds]


def _is_same_model(one: Evaluation, other: Evaluation) -> bool:
    """Says whether the settings in which the two differ change at most how the outputs are scored."""
    return one.test is not None and one.test == other.test and bool(evidence.have_same_outputs(one, other))
