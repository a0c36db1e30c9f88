"""Runs `retrain` for a build function or a script, whose data and metric only its own code knows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from orchestrator.config.fingerprint import digest
from orchestrator.ledger.state import SweepState, Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import BASE_MODEL, CODE, FINGERPRINT_FORMAT, GIT_COMMIT
from orchestrator.retraining.custom import cluster, evidence, reads
from orchestrator.retraining.custom.champion import START_AFRESH, Champion, Misfit
from orchestrator.retraining.custom.settings import Differences
from orchestrator.retraining.decision import (
    CHALLENGER,
    CHAMPION,
    CannotScore,
    Comparison,
    decide,
    without_interval,
)
from orchestrator.retraining.job import Retrainer
from orchestrator.retraining.promotion import Contest
from orchestrator.retraining.retrain_runs import RetrainRun, attempt_fingerprint, in_paths_of_run, move_since
from orchestrator.tracking.models.packaging import WEIGHTS, DoesNotLoad, read_evaluation
from orchestrator.tracking.models.registry import Version
from trials.errors import SettingError, suggestion
from trials.scoring.evaluation import Evaluation

_MAY_MISREAD = (
    "few of the champion's examples recur, and the Trainer has no tokenizer, so its inputs may have "
    "another vocabulary now"
)


class CustomRetrainer(Retrainer):
    UNCHANGED = "the script's data and initial weights, its files, the code and the config"

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        with self._open_jobs() as self._jobs:
            self._data = self._data_fingerprint()
            # Data that cannot be hashed is like no other, so `search.reuse` then finds no trial.
            self._inputs.scripts_data = self._data or uuid4().hex
            yield

    def _data_fingerprint(self) -> str | None:
        """Runs the script without training. Nothing else tells whether a database or the Hub has new data."""
        self._terminal.say("Reading the script's data, and testing its untrained model")
        settings, champion = self._loaded.settings(self._inputs.samples[0]), self._registry.champion()
        try:
            found = self._jobs.score(None, settings, {}, champion.value("tier") if champion else 0)
        except (Misfit, CannotScore) as error:  # An untrained model may fail where a trained one does not.
            self._terminal.warn(f"the script could not be tested untrained, so no run is skipped: {error}")
            return None
        if problem := self._missing_metric(found):
            raise SettingError("metric.name" if found.metrics else "task", problem)
        if found.fingerprint is None:
            self._terminal.warn("the script's data is a stream or cannot be hashed, so no run is skipped")
        return found.fingerprint

    def _missing_metric(self, found: Evaluation) -> str | None:
        task, metric = self._loaded.config.task, self._loaded.config.metric.name
        if not found.metrics:
            fix = "Return a test_dataset"
            if self._loaded.catalog.script:
                fix = "After train(), let it evaluate or predict labelled data that its Trainer has not had"
            return f"{task} gives no test metrics, and retrain compares models on test data. {fix}"
        if found.name_of(metric) not in found.metrics:
            problem = f"the test metrics of {task} lack {metric}, by which retrain compares models"
            return f"{problem}. {suggestion(metric, found.metrics)}"
        return None

    def _can_resume(self, run: RetrainRun, state: SweepState) -> bool:
        is_same = (run.data, state.inputs.get(CODE)) == (self._data, self._inputs.fingerprints().get(CODE))
        return is_same and super()._can_resume(run, state)

    def _fingerprint(self, run: RetrainRun, state: SweepState) -> str:
        return digest([super()._fingerprint(run, state), run.data, reads.files_read(run.folder)])

    def _is_unchanged(self, last: RetrainRun | None, attempt: str | None) -> bool:
        if last is None or self._data is None:
            return False
        inputs, move = self._inputs.fingerprints(), move_since(last.folder.id, self._loaded)
        files = reads.as_they_are(reads.files_read(last.folder), move)
        return attempt in [
            digest([attempt_fingerprint(config, inputs, FINGERPRINT_FORMAT), self._data, files])
            for loaded in (self._loaded, self._loaded.with_earlier_default())
            for config in [in_paths_of_run(last, loaded)]
        ]

    def _check_champion(self, champion: Version) -> None:
        self._terminal.say("Checking that the champion still fits the script")
        settings = self._loaded.settings(self._inputs.samples[0])
        self._champion(self._jobs, champion, settings, champion.value("tier")).rebuilt(None)

    def _contest(
        self, folder: SweepFolder, state: SweepState, winner: Trial, champion: Version | None
    ) -> Contest:
        config, commits = self._loaded.config, reads.hub_commits(folder)
        settings, goal = self._loaded.settings(winner.params), state.goal
        self._terminal.say(
            f"Scoring the challenger{' and the champion' if champion else ''} on the test data"
        )
        with self._open_jobs() as jobs:
            try:
                new = self._score(jobs, folder.model(winner.id), commits, winner.tier, settings)
            except Misfit as error:
                raise CannotScore(CHALLENGER, error) from None
            rows, old_score = new.test.count if new.test else None, None
            metric, notes = new.name_of(config.metric.name), list(map(self._loaded.redact, new.caveats))
            if champion is not None:
                rival = self._champion(jobs, champion, settings, max(winner.tier, champion.value("tier")))
                old, doubts = rival.against(new, metric)
                old_score, notes = old.metrics[old.name_of(config.metric.name)], notes + doubts
        comparison = without_interval(metric, goal, rows, new.metrics[metric], old_score)
        if champion is not None and evidence.may_misread(rival.registered, old):
            self._refuse_if_it_decides(comparison, rival.registered)
            notes.append(_MAY_MISREAD)
        facts = {
            "task": config.task,
            "tier": winner.tier,
            "hub_commits": commits,
            "code_fingerprint": state.inputs.get(CODE),
            "git_commit": state.inputs.get(GIT_COMMIT),
            "data_fingerprint": self._data,
            "base_model_fingerprint": state.inputs.get(BASE_MODEL),
        }
        return Contest(comparison, notes, facts, asdict(replace(new, caveats=[])))

    def _refuse_if_it_decides(self, found: Comparison, registered: Evaluation) -> None:
        """A champion that misreads its inputs loses to anything, so it must also lose with its old score."""
        rules, goal = self._loaded.config.retrain, self._loaded.config.metric.goal
        then = registered.metrics.get(found.metric)
        earlier = without_interval(found.metric, goal, found.rows, found.challenger, then)
        if decide(rules, goal, found)[0] and not decide(rules, goal, earlier)[0]:
            raise CannotScore(
                CHAMPION,
                f"its {found.metric} has gone from {then:.4g} to {found.champion:.4g}, and only that lets "
                f"the challenger's {found.challenger:.4g} win. But {_MAY_MISREAD}. {START_AFRESH}",
            )

    def _champion(
        self, jobs: cluster.Jobs, version: Version, settings: Mapping[str, Any], tier: int
    ) -> Champion:
        loaded, package = self._loaded, self._download(version)
        try:
            registered = Evaluation.from_data(read_evaluation(package))
        except DoesNotLoad as error:
            raise CannotScore(CHAMPION, f"{error}. If its files are lost for good, roll back") from None
        params = self._value(version, "params")
        swept, inputs = [*params, *loaded.swept], self._inputs
        names_data = partial(
            reads.names_data, folder=loaded.path.parent, inputs=inputs.snapshot.manifest.inputs
        )
        return Champion(
            partial(self._score, jobs, package / WEIGHTS, version.value("hub_commits"), tier),
            registered,
            Differences.between(self._value(version, "settings"), settings, swept, names_data, params),
            version.value("code_fingerprint") != inputs.fingerprints().get(CODE),
        )

    def _score(
        self,
        jobs: cluster.Jobs,
        folder: Path,
        commits: dict[str, str],
        tier: int,
        settings: Mapping[str, Any],
    ) -> Evaluation:
        found = jobs.score(folder, settings, commits, tier)
        if problem := self._missing_metric(found):
            raise Misfit(problem)
        return found

    def _open_jobs(self) -> cluster.Jobs:
        return cluster.Jobs(self._loaded, self._inputs, self._terminal, self._signals, self._services)
