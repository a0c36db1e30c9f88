"""Holds a Ray connection on which a config's resources are validated and its inputs are staged."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.connection import Cluster, connected, job_environment
from orchestrator.cluster.embedded.node import EmbeddedNode
from orchestrator.cluster.file_staging import FileStager
from orchestrator.cluster.first_reads import FirstReads
from orchestrator.cluster.memory_lookup import MemoryLookup
from orchestrator.cluster.resources import (
    Node,
    has_one_kind_of_device,
    refuse_impossible,
    resolve_tiers,
    trials_at_once,
)
from orchestrator.cluster.trial_specs import TrialSpecBuilder
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.state import Attempt
from orchestrator.preflight.inputs import Inputs
from orchestrator.preflight.sources import InputChanged
from trials.errors import InputError, SettingError
from trials.records import Ended, Record
from trials.spec import TRAINING_JOBS, Assignment

RECOUNT_SECONDS = 5


class ClusterSession:
    def __init__(self, loaded: LoadedConfig, cluster: Cluster, inputs: Inputs, store: ArtifactStore) -> None:
        self.address = cluster.address
        self._cluster = cluster
        self._loaded = loaded
        config, output_dir = loaded.config, loaded.config.output_dir
        self._resources = config.resources
        nodes = cluster.nodes()
        self._nodes, self._counted_at = nodes, time.monotonic()
        self._seen = dict(nodes)  # A collapse may have been measured on a node that is gone.
        self.tiers = resolve_tiers(config.resources, loaded.memory().limit_bytes, self._possible_nodes())
        refuse_impossible(self.tiers, config.resources.workers, self._possible_nodes())
        self.max_concurrent = config.resources.max_concurrent
        # NCCL refuses two ranks on one device, and the ranks of a trial keep one pace.
        may_share = config.resources.gpus == "auto" and config.resources.workers == 1
        self.shares_gpus = may_share and self.tiers[0].gpus > 0
        able = [key for key, node in nodes.items() if any(tier.workers_on(node) for tier in self.tiers)]
        self._stager = FileStager(store, able if cluster.address else [], has_unseen_nodes=not able)
        self._stager.clean_nodes()  # A killed driver leaves its copy of the code there.
        self._stager.check_storage()
        snapshot = self._stager.snapshot(inputs.snapshot)
        self.first_reads = FirstReads(inputs.snapshot.uncopied())
        commits = self.first_reads.hub_commits
        self._specs = TrialSpecBuilder(loaded, inputs, store, self._stager, self.tiers, snapshot, commits)
        self._memory = MemoryLookup(output_dir, self._has_one_kind_of_device)

    def slots(self) -> int:
        """Returns how many trials can run at once, without the sharing of `resources.gpus: auto`."""
        capacity = trials_at_once(self.tiers[0], self._resources.workers, list(self.nodes().values()))
        if self._cluster.on_demand:  # An autoscaler adds nodes only for requests that wait.
            capacity = self.max_concurrent or capacity + 1
        return max(1, min(capacity, self.max_concurrent or capacity))

    def nodes(self, recount: bool = False) -> dict[str, Node]:
        if recount or time.monotonic() - self._counted_at > RECOUNT_SECONDS:
            self._nodes, self._counted_at = self._cluster.nodes(), time.monotonic()
            self._seen |= self._nodes
        return self._nodes

    def assign(self, attempt: Attempt) -> Assignment | list[Record]:
        """Returns the attempt's assignment, or its final records if it need not run."""
        try:
            spec = self._specs.spec(attempt.trial)
        except InputChanged as error:
            return [Ended("failed", str(error), "setup")]
        except SettingError as error:  # The ledger gets the message that the command would show.
            return [Ended("failed", str(self._loaded.error(error.key, error.problem)))]
        except InputError as error:
            return [Ended("failed", str(error))]
        if attempt.job not in TRAINING_JOBS:
            return Assignment(attempt.job, spec)
        hinted = self._memory.with_hints(attempt.trial, spec, self._loaded.settings(attempt.trial.params))
        return hinted if isinstance(hinted, list) else Assignment(attempt.job, hinted)

    def record(self, attempt: Attempt, records: Sequence[Record]) -> Sequence[Record]:
        if attempt.job not in TRAINING_JOBS:
            return records
        return self._memory.record(attempt.trial, self.first_reads.checked(records))

    def close(self) -> None:
        self._memory.cache.save()
        self._stager.clean_nodes(seconds=3)

    def _possible_nodes(self) -> list[Node]:
        return [*self._nodes.values(), *self._cluster.on_demand]

    def _has_one_kind_of_device(self, tier: int) -> bool:
        self.nodes(recount=True)
        cluster = self._cluster
        return has_one_kind_of_device(self.tiers[tier], self._seen, cluster.on_demand, cluster.gpu_kinds)


@contextmanager
def open_session(
    loaded: LoadedConfig, inputs: Inputs, store: ArtifactStore, node: EmbeddedNode | None = None
) -> Iterator[ClusterSession]:
    if job_environment().get("working_dir"):  # A second node on this host deletes and unpacks it again.
        os.chdir(loaded.config.output_dir)
    with (
        connected(loaded.config.ray.address, node=node) as cluster,
        closing(ClusterSession(loaded, cluster, inputs, store)) as session,
    ):
        yield session
