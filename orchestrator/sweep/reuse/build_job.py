"""Builds a custom Trainer on a worker, and stops the job before it trains."""

from collections.abc import Sequence
from contextlib import suppress

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.session import ClusterSession
from orchestrator.config.schema.search_space import Params
from orchestrator.ledger.state import Attempt, Trial
from orchestrator.report.terminal import Terminal
from orchestrator.signals import Signals
from orchestrator.sweep.reuse.own_data import BuildTrainer
from orchestrator.sweep.scratch_session import run_to_the_end
from trials.records import Ended, Record, Started
from trials.spec import LOG


def on_a_worker(
    session: ClusterSession, store: ArtifactStore, signals: Signals, terminal: Terminal
) -> BuildTrainer:
    def build(params: Params, tier: int) -> Started | Ended:
        terminal.say("Building the Trainer, to compare its data with that of earlier trials")
        job = _UntilStarted(Trial("reuse", params, tier=min(tier, len(session.tiers) - 1)))
        try:
            run_to_the_end(job, session, signals, terminal)
        finally:
            with suppress(OSError):
                store.storage.discard(store.trial("reuse") / LOG)
                store.storage.discard(store.trial("reuse"))
        return job.result

    return build


class _UntilStarted:
    """Runs one dry run as far as its Trainer."""

    def __init__(self, trial: Trial) -> None:
        self._attempts = iter([Attempt(trial, "dry_run")])
        self.result: Started | Ended = Ended("interrupted", "its job was stopped")
        self.stopping: tuple[str, str] | None = None

    def next_attempt(self) -> Attempt | None:
        return None if self.stopping else next(self._attempts, None)

    def stop(self, status: str, reason: str) -> None:
        self.stopping = status, reason

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool:
        for record in records:
            # A collapse that is certain comes with a `Started` that no worker has sent.
            if isinstance(record, Ended) or (isinstance(record, Started) and record.facts):
                self.result = record
                return False
        return not self.stopping
