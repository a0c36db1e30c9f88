"""Runs attempts on Ray Tune. Each attempt is one trial to Tune."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.cluster import private_ray
from orchestrator.cluster.session import ClusterSession
from orchestrator.ledger.state import Attempt
from orchestrator.signals import Signals
from trials.records import Record
from trials.spec import Assignment
from trials.worker.rank_actors import worker_lost
from trials.worker.trainable import TrialTrainable

# Of the 30 seconds that Kubernetes and most clouds allow, the rest is for closing the runs.
SECONDS_TO_SAVE = 15
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # a resume reads the ledger, and not Tune's snapshots
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the slots bound them
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
}
WAIT_TIMEOUT = 60
MAX_SECONDS_AWAY = 1  # from Tune's loop, while trials end without running


class Controller(Protocol):
    """Says what to run, and hears what comes of it."""

    stopping: tuple[str, str] | None

    def next_attempt(self) -> Attempt | None: ...

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool: ...

    def stop(self, status: str, reason: str) -> None: ...


class _SharedState:
    """Holds what the searcher, the scheduler and the stopper share."""

    def __init__(self, controller: Controller, session: ClusterSession) -> None:
        self.controller = controller
        self.session = session
        self.attempts: dict[str, Attempt] = {}  # by Tune's id
        self.reporting: set[str] = set()
        self.lost_to: dict[str, Exception] = {}
        self.error: Exception | None = None

    def forget(self, tune_id: str) -> None:
        del self.attempts[tune_id]
        self.reporting.discard(tune_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()  # Tune pickles its searcher and scheduler for snapshots that are never read


class _TuneSearcher(Searcher):
    def __init__(self, shared: _SharedState) -> None:
        super().__init__()
        self._shared = shared

    def suggest(self, trial_id: str) -> Any:
        shared, session = self._shared, self._shared.session
        began = time.monotonic()
        while len(shared.attempts) < session.slots() and (attempt := shared.controller.next_attempt()):
            assignment = session.assign(attempt)
            if isinstance(assignment, Assignment):
                shared.attempts[trial_id] = attempt
                return {"assignment": assignment, "bundles": session.bundles(attempt)}
            shared.controller.on_records(attempt, assignment)
            if time.monotonic() - began > MAX_SECONDS_AWAY:
                return None  # Tune sees to signals and running trials, and asks again
        return None if shared.attempts else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}


class _TuneScheduler(FIFOScheduler):
    """Passes each result to the controller, and stops the trial if the controller says so."""

    def __init__(self, shared: _SharedState) -> None:
        super().__init__()
        self._shared = shared

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        shared = self._shared
        shared.reporting.add(trial.trial_id)
        try:
            attempt = shared.attempts[trial.trial_id]
            goes_on = shared.controller.on_records(attempt, shared.session.record(attempt, result["records"]))
        except Exception as error:  # Tune would bury it in the text of an error of its own
            shared.error, goes_on = error, False
        if not goes_on:
            shared.forget(trial.trial_id)
            return TrialScheduler.STOP
        if shared.controller.stopping:
            private_ray.actor_of(trial).interrupt.remote()
        return TrialScheduler.CONTINUE

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        shared = self._shared
        if trial.trial_id in shared.attempts:
            error = shared.lost_to.pop(trial.trial_id, None) or trial.get_error()
            shared.controller.on_records(shared.attempts[trial.trial_id], [worker_lost(error)])
            shared.forget(trial.trial_id)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return None  # Tune then starts pending trials in their order, without a walk over all finished ones


class _TuneStopper(tune.Stopper):
    """Ends the run after a signal or an error. Tune asks it after every event, and ten times a second."""

    def __init__(self, shared: _SharedState, signals: Signals, warn: Callable[[str], None]) -> None:
        self._shared = shared
        self._signals = signals
        self._warn = warn
        self._deadline: float | None = None
        self._complain_at = time.monotonic() + WAIT_TIMEOUT

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        shared, now = self._shared, time.monotonic()
        if shared.reporting:
            self._complain_at = now + WAIT_TIMEOUT
        elif now > self._complain_at:
            self._complain_at = math.inf
            self._warn("every trial is waiting for resources: `ray status` shows what holds them")
        if self._signals.received:
            shared.controller.stop("interrupted", f"interrupted by {self._signals.received.name}")
        if not shared.controller.stopping:
            return shared.error is not None
        self._deadline = self._deadline or now + SECONDS_TO_SAVE
        return not shared.reporting or now > self._deadline

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


def run_attempts(
    controller: Controller, session: ClusterSession, signals: Signals, warn: Callable[[str], None]
) -> None:
    os.environ.update(_TUNE_SETTINGS)
    shared = _SharedState(controller, session)
    trainable = tune.with_resources(
        TrialTrainable, lambda config: tune.PlacementGroupFactory(config["bundles"])
    )
    with tempfile.TemporaryDirectory() as unused, private_ray.surviving_lost_workers(shared.lost_to):
        tune.run(
            trainable,
            search_alg=_TuneSearcher(shared),
            scheduler=_TuneScheduler(shared),
            stop=_TuneStopper(shared, signals, warn),
            num_samples=-1,
            reuse_actors=True,
            storage_path=unused,
            trial_dirname_creator=lambda trial: "trial",
            raise_on_failed_trial=False,
            verbose=0,
        )
    if shared.error is not None:
        raise shared.error
