"""Runs a custom Trainer's scoring jobs on the cluster, one after another."""

from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.cluster.session import ClusterSession
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.state import Trial
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.retraining.custom.champion import Misfit
from orchestrator.retraining.decision import BOTH, CannotScore
from orchestrator.retraining.scoring import Scorer
from orchestrator.signals import Signals
from orchestrator.sweep.scratch_session import run_to_the_end, scratch_session
from orchestrator.sweep.services import Services
from trials.scoring.evaluation import OWN_SECTION, Evaluation
from trials.spec import Settings


class _WholeSettings(LoadedConfig):
    """Takes a job's params as all of its settings, since a champion's need not fit today's config."""

    def settings(self, params: Mapping[str, Any]) -> Settings:
        return Settings(deepcopy(dict(params)))


class Jobs(ExitStack):
    """Connects to Ray for the first job, and leaves it at the block's end."""

    def __init__(
        self, loaded: LoadedConfig, inputs: Inputs, terminal: Terminal, signals: Signals, services: Services
    ) -> None:
        super().__init__()
        self._loaded = _WholeSettings(**vars(loaded))
        self._inputs = inputs
        self._terminal = terminal
        self._signals = signals
        self._services = services
        self._names: list[str] = []

    def score(
        self, folder: Path | None, settings: Mapping[str, Any], commits: Mapping[str, str], tier: int
    ) -> Evaluation:
        """Scores a saved model, or else the untrained one. `commits` pin the Hub's models."""
        config, session = self._loaded.config, self._session
        self._names.append(name := f"score-{len(self._names) + 1}")
        model = {OWN_SECTION: settings["model"]} | ({"name": str(folder)} if folder else {})
        trial = Trial(name, {**settings, "model": model}, tier=min(tier, len(config.resources.tiers)))
        session.first_reads.hub_commits.clear()
        session.first_reads.hub_commits.update(commits)
        scorer = Scorer([trial], config.recovery.max_restarts)
        run_to_the_end(scorer, session, self._signals, self._terminal)
        if failure := scorer.failure:
            cause = self._loaded.redact(str(failure.cause))
            raise CannotScore(BOTH, cause) if failure.who == BOTH else Misfit(cause)
        return scorer.statistics[name]

    @cached_property
    def _session(self) -> ClusterSession:
        self._services.start_ray(self._loaded.config.ray.address)  # The sweep and the later jobs use it too.
        node = self._services.ray_node
        return self.enter_context(
            scratch_session(self._loaded, self._terminal, self._names, self._inputs, node)
        )
