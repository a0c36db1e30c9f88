"""A cluster that has been checked and stocked for a config's trials."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.connection import Cluster, connected, job_environment
from orchestrator.cluster.file_staging import FileStager
from orchestrator.cluster.memory_lookup import MemoryLookup
from orchestrator.cluster.resources import Node, refuse_impossible, resolve_tiers, trials_at_once
from orchestrator.cluster.trial_specs import TrialSpecBuilder
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.state import Attempt
from orchestrator.preflight.inputs import Inputs
from trials.errors import InputError, SettingError
from trials.records import Ended, Record
from trials.spec import TRAINING_JOBS, Assignment

RECOUNT_SECONDS = 5


class ClusterSession:
    def __init__(self, loaded: LoadedConfig, cluster: Cluster, inputs: Inputs, store: ArtifactStore) -> None:
        self.address = cluster.address
        self._cluster = cluster
        self._locate = loaded.error
        self._resources = loaded.config.resources
        nodes = cluster.nodes()
        self._nodes, self._counted_at = list(nodes.values()), time.monotonic()
        self._tiers = resolve_tiers(loaded, self._possible_nodes())
        refuse_impossible(loaded, self._tiers, self._possible_nodes())
        able = [key for key, node in nodes.items() if any(tier.workers_on(node) for tier in self._tiers)]
        self._shipper = FileStager(loaded, store, able if cluster.address else [], has_unseen_nodes=not able)
        self._shipper.clean_nodes()  # a driver that was killed has left its copy of the code there
        self._shipper.check_storage()
        self._shipper.code_folder()
        self._assigner = TrialSpecBuilder(loaded, inputs, store, self._shipper, self._tiers)
        self._recall = MemoryLookup(loaded, self._has_one_kind_of_device)

    def slots(self) -> int:
        """No more trials are drawn than can run, so that each draw knows every result so far."""
        if time.monotonic() - self._counted_at > RECOUNT_SECONDS:
            self._nodes, self._counted_at = list(self._cluster.nodes().values()), time.monotonic()
        room = trials_at_once(self._tiers[0], self._resources.workers, self._nodes)
        if self._cluster.on_demand:  # an autoscaler adds nodes only for requests that wait
            room = self._resources.max_concurrent or room + 1
        return max(1, min(room, self._resources.max_concurrent or room))

    def bundles(self, attempt: Attempt) -> list[dict[str, float]]:
        return [self._tiers[attempt.trial.tier].bundle] * self._resources.workers

    def assign(self, attempt: Attempt) -> Assignment | list[Record]:
        """Or the attempt's records, if its end is certain without running it."""
        try:
            spec = self._assigner.spec(attempt.trial)
        except SettingError as error:  # The ledger gets the message that the command would show.
            return [Ended("failed", str(self._locate(error.key, error.problem)))]
        except InputError as error:
            return [Ended("failed", str(error))]
        informed = self._recall.with_hints(attempt.trial, spec) if attempt.job in TRAINING_JOBS else spec
        return informed if isinstance(informed, list) else Assignment(attempt.job, informed)

    def record(self, attempt: Attempt, records: Sequence[Record]) -> Sequence[Record]:
        return self._recall.record(attempt.trial, records) if attempt.job in TRAINING_JOBS else records

    def close(self) -> None:
        self._recall.book.save()
        self._shipper.clean_nodes(seconds=3)

    def _possible_nodes(self) -> list[Node]:
        return [*self._nodes, *self._cluster.on_demand]

    def _has_one_kind_of_device(self, tier: int) -> bool:
        able = filter(self._tiers[tier].workers_on, self._possible_nodes())
        kinds = {frozenset(name for name in node if name.startswith("accelerator_type:")) for node in able}
        return len(kinds) == 1 or not self._tiers[tier].gpus


@contextmanager
def open_session(loaded: LoadedConfig, inputs: Inputs, store: ArtifactStore) -> Iterator[ClusterSession]:
    if job_environment().get("working_dir"):  # a second node on this host deletes it, and unpacks it anew
        os.chdir(loaded.config.output_dir)
    with connected(loaded) as cluster:
        session = ClusterSession(loaded, cluster, inputs, store)
        try:
            yield session
        finally:
            session.close()
