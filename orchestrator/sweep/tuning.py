"""Runs the conductor's attempts on Ray Tune. Each attempt is one trial to Tune."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.sweep import private_ray
from orchestrator.sweep.conductor import Attempt, Conductor
from trials.errors import InputError
from trials.ranks import worker_lost
from trials.records import Ended
from trials.spec import Assignment
from trials.trainable import TrialTrainable

# Of the 30 seconds that Kubernetes and most clouds allow, the rest is for closing the runs.
SECONDS_TO_SAVE = 15
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # a resume reads the ledger, and not Tune's snapshots
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the slots bound them
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
}

Bundles = list[dict[str, float]]


class Dispatch:
    """What the searcher, the scheduler and the stopper share."""

    def __init__(
        self,
        conductor: Conductor,
        assign: Callable[[Attempt], tuple[Assignment, Bundles]],
        slots: Callable[[], int],
        tick: Callable[[bool], None],
    ) -> None:
        self.conductor = conductor
        self.assign = assign
        self.slots = slots
        self.tick = tick  # is told whether every attempt is waiting for resources
        self.attempts: dict[str, Attempt] = {}  # by Tune's id
        self.at_work: set[str] = set()
        self.lost_to: dict[Any, Exception] = {}
        self.error: Exception | None = None

    def forget(self, tune_id: str) -> None:
        del self.attempts[tune_id]
        self.at_work.discard(tune_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()  # Tune pickles its searcher and scheduler for snapshots that are never read


class _Source(Searcher):
    def __init__(self, dispatch: Dispatch) -> None:
        super().__init__()
        self._dispatch = dispatch

    def suggest(self, trial_id: str) -> Any:
        dispatch, conductor = self._dispatch, self._dispatch.conductor
        while len(dispatch.attempts) < dispatch.slots() and (attempt := conductor.next_attempt()):
            try:
                assignment, bundles = dispatch.assign(attempt)
            except InputError as error:
                conductor.note(attempt, [Ended("failed", str(error))])
                continue
            dispatch.attempts[trial_id] = attempt
            return {"assignment": assignment, "bundles": bundles}
        return None if dispatch.attempts else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}


class _Scheduler(FIFOScheduler):
    """Prunes collapsed and diverged trials, and those that the config's rule finds weak."""

    def __init__(self, dispatch: Dispatch) -> None:
        super().__init__()
        self._dispatch = dispatch

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        dispatch = self._dispatch
        dispatch.at_work.add(trial.trial_id)
        try:
            goes_on = dispatch.conductor.note(dispatch.attempts[trial.trial_id], result["records"])
        except Exception as error:  # Tune would bury it in the text of an error of its own
            dispatch.error, goes_on = error, False
        if not goes_on:
            dispatch.forget(trial.trial_id)
            return TrialScheduler.STOP
        if dispatch.conductor.stopping:
            private_ray.actor_of(trial).interrupt.remote()
        return TrialScheduler.CONTINUE

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        dispatch = self._dispatch
        if trial.trial_id in dispatch.attempts:
            error = dispatch.lost_to.pop(private_ray.actor_of(trial), None) or trial.get_error()
            dispatch.conductor.note(dispatch.attempts[trial.trial_id], [worker_lost(error)])
            dispatch.forget(trial.trial_id)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return None  # Tune then starts pending trials in their order, without a walk over all finished ones


class _Stopper(tune.Stopper):
    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self._deadline: float | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        dispatch = self._dispatch
        dispatch.tick(bool(dispatch.attempts) and not dispatch.at_work)
        if not dispatch.conductor.stopping:
            return dispatch.error is not None
        self._deadline = self._deadline or time.monotonic() + SECONDS_TO_SAVE
        return not dispatch.at_work or time.monotonic() > self._deadline


def run_attempts(dispatch: Dispatch) -> None:
    os.environ.update(_TUNE_SETTINGS)
    trainable = tune.with_resources(
        TrialTrainable, lambda config: tune.PlacementGroupFactory(config["bundles"])
    )
    with tempfile.TemporaryDirectory() as unused, private_ray.surviving_lost_workers(dispatch.lost_to):
        tune.run(
            trainable,
            search_alg=_Source(dispatch),
            scheduler=_Scheduler(dispatch),
            stop=_Stopper(dispatch),
            num_samples=-1,
            reuse_actors=True,
            storage_path=unused,
            trial_dirname_creator=lambda trial: "trial",
            raise_on_failed_trial=False,
            verbose=0,
        )
    if dispatch.error is not None:
        raise dispatch.error
