"""Runs attempts on Ray Tune. Each attempt is one trial to Tune."""

import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from orchestrator.cluster import private_ray
from orchestrator.cluster.placement.base import Launch, Placement
from orchestrator.cluster.placement.shared import SharedPlacement
from orchestrator.cluster.session import ClusterSession
from orchestrator.ledger.state import Attempt
from orchestrator.signals import Signals
from trials.records import Ended, Record
from trials.spec import Assignment
from trials.worker.rank_actors import worker_lost
from trials.worker.stalls.watchdog import MIN_SECONDS_TO_START, Silence
from trials.worker.trainable import TrialTrainable

# Of the 30 seconds that Kubernetes and most clouds allow, the rest is for closing the runs.
SECONDS_TO_SAVE = 15
SECONDS_TO_END_A_STALL = 30  # that an actor may take over the stacks and the kill
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # a resume reads the ledger, and not Tune's snapshots
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the slots bound them
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
}
WAIT_TIMEOUT = 60
MAX_SECONDS_AWAY = 1  # from Tune's loop, while trials end without running
POLL_SECONDS = 0.05
KEEP_ACTOR_SECONDS = 30  # for the node's next trial, which may have to wait for its share

ShouldSave = Callable[[Attempt], bool]


class Controller(Protocol):
    """Says what to run, and hears what comes of it."""

    stopping: tuple[str, str] | None

    def next_attempt(self) -> Attempt | None: ...

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool: ...

    def stop(self, status: str, reason: str) -> None: ...


class _SharedState:
    """Holds what the searcher, the scheduler and the stopper share."""

    def __init__(
        self, controller: Controller, session: ClusterSession, placement: Placement, should_save: ShouldSave
    ) -> None:
        self.controller = controller
        self.should_save = should_save
        self.session = session
        self.placement = placement
        self.launches: dict[str, Launch] = {}  # by Tune's id
        self.reporting: set[str] = set()
        self.actors: dict[str, tuple[Any, Silence]] = {}
        self.lost_to: dict[str, Exception] = {}
        self.error: Exception | None = None

    def forget(self, tune_id: str, actor: Any = None) -> None:
        self.placement.on_end(self.launches.pop(tune_id), actor)
        self.reporting.discard(tune_id)
        self.actors.pop(tune_id, None)

    def watch(self, tune_id: str, actor: Any) -> None:
        """Kills an actor that hangs itself, as on a lost file server. It answers each second otherwise."""
        silence = self.actors.setdefault(tune_id, (actor, Silence()))[1]
        margin = SECONDS_TO_END_A_STALL if tune_id in self.reporting else MIN_SECONDS_TO_START
        if silence.tick() > self.launches[tune_id].assignment.spec.stall_seconds + margin:
            self.lost_to[tune_id] = TimeoutError()
            silence.reset()
            ray.kill(actor)

    def lose(self, tune_id: str, ended: Ended) -> None:
        launch = self.launches[tune_id]
        self.controller.on_records(launch.attempt, self.placement.on_records(launch, [ended], 0))
        self.forget(tune_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()  # Tune pickles its searcher and scheduler for snapshots that are never read


class _TuneSearcher(Searcher):
    def __init__(self, shared: _SharedState, should_stop: Callable[[], bool]) -> None:
        super().__init__()
        self._shared = shared
        self._should_stop = should_stop

    def suggest(self, trial_id: str) -> Any:
        shared = self._shared
        controller, placement, began = shared.controller, shared.placement, time.monotonic()
        while controller.stopping or (launch := placement.next_launch()) is None:
            if placement.has_room() and (attempt := controller.next_attempt()):
                assignment = shared.session.assign(attempt)
                if isinstance(assignment, Assignment):
                    placement.submit(attempt, assignment)
                    continue
                controller.on_records(attempt, assignment)
                if time.monotonic() - began > MAX_SECONDS_AWAY:
                    return None  # Tune sees to signals and running trials, and asks again
            elif shared.launches:
                return None
            elif not placement.count or self._should_stop():
                return Searcher.FINISHED
            else:  # With no trial of its own, Tune would ask once a second, and never consult the stopper.
                time.sleep(POLL_SECONDS)
        shared.launches[trial_id] = launch
        # Tune writes each config to disk, so the settings and the Hub's token go by reference.
        return {
            "assignment": ray.put(launch.assignment),
            "bundles": launch.bundles,
            "node_id": launch.node_id,
        }

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def get_state(self) -> dict[str, Any]:
        return {}


class _TuneScheduler(FIFOScheduler):
    """Passes each result to the controller, and stops the trial if the controller says so."""

    def __init__(self, shared: _SharedState) -> None:
        super().__init__()
        self._shared = shared
        self._kept_actors: deque[tuple[float, Callable[[], None]]] = deque()  # until when, and its release

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        shared = self._shared
        shared.reporting.add(trial.trial_id)
        launch, actor = shared.launches[trial.trial_id], private_ray.actor_of(trial)
        shared.actors[trial.trial_id] = actor, Silence()
        try:
            records = shared.placement.on_records(launch, result["records"], result["seconds"])
            goes_on = shared.controller.on_records(
                launch.attempt, shared.session.record(launch.attempt, records)
            )
        except Exception as error:  # Tune would bury it in the text of an error of its own
            shared.error, goes_on = error, False
        if not goes_on:
            has_exited = any(isinstance(each, Ended) for each in result["records"])
            shared.forget(trial.trial_id, None if has_exited else actor)
            if launch.node_id is not None:
                until = time.monotonic() + KEEP_ACTOR_SECONDS
                self._kept_actors.append((until, private_ray.keep_actor(tune_controller, trial)))
            return TrialScheduler.STOP
        if shared.controller.stopping or shared.should_save(launch.attempt):
            actor.interrupt.remote()
        else:
            shared.placement.instruct(launch, actor)
        return TrialScheduler.CONTINUE

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        shared = self._shared
        if trial.trial_id in shared.launches:
            error = shared.lost_to.pop(trial.trial_id, None) or trial.get_error()
            shared.lose(trial.trial_id, worker_lost(error))

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        shared = self._shared
        while self._kept_actors and self._kept_actors[0][0] < time.monotonic():
            self._kept_actors.popleft()[1]()
        for trial in list(tune_controller.get_live_trials()):  # Ray would wait for a lost node for ever.
            launch = shared.launches.get(trial.trial_id)
            if launch and trial.status == trial.PENDING and shared.placement.is_stranded(launch):
                tune_controller.stop_trial(trial)
                shared.lose(trial.trial_id, Ended("failed", "its node was lost before it began", "crash"))
            elif launch and trial.status == trial.RUNNING:
                shared.watch(trial.trial_id, private_ray.actor_of(trial))
        return None  # Tune then starts pending trials in their order, without a walk over all finished ones

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


class _TuneStopper(tune.Stopper):
    """Ends the run after a signal, an error or the deadline. Tune asks it at least ten times a second."""

    def __init__(self, shared: _SharedState, signals: Signals, warn: Callable[[str], None]) -> None:
        self._shared = shared
        self._signals = signals
        self._warn = warn
        self._saved_by: float | None = None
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
        elif self._signals.deadline.has_passed:
            shared.controller.stop("interrupted", self._signals.deadline.reason)
        if not shared.controller.stopping:
            return shared.error is not None
        self._saved_by = self._saved_by or now + SECONDS_TO_SAVE
        if shared.reporting and now < self._saved_by:
            return False
        while shared.actors:  # Tune would wait for each of them once more.
            ray.kill(shared.actors.popitem()[1][0])
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()


def run_attempts(
    controller: Controller,
    session: ClusterSession,
    signals: Signals,
    warn: Callable[[str], None],
    should_save: ShouldSave = lambda attempt: False,
) -> None:
    """Runs until the controller has no attempt left. One is interrupted once `should_save` says so."""
    os.environ.update(_TUNE_SETTINGS)
    placement = SharedPlacement(session) if session.shares_gpus else Placement(session)
    shared = _SharedState(controller, session, placement, should_save)
    stopper = _TuneStopper(shared, signals, warn)
    with (
        closing(placement),
        tempfile.TemporaryDirectory() as unused,
        private_ray.surviving_lost_workers(shared.lost_to),
    ):
        tune.run(
            TrialTrainable,
            search_alg=_TuneSearcher(shared, stopper.stop_all),
            scheduler=_TuneScheduler(shared),
            stop=stopper,
            num_samples=-1,
            reuse_actors=True,
            storage_path=unused,
            trial_dirname_creator=lambda trial: "trial",
            raise_on_failed_trial=False,
            verbose=0,
        )
    if shared.error is not None:
        raise shared.error
