"""Opens a temporary cluster session, for jobs outside a sweep. It has no ledger and leaves no files."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.embedded.node import EmbeddedNode
from orchestrator.cluster.session import ClusterSession, open_session
from orchestrator.cluster.tune_backend import Controller, run_attempts
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.state import Attempt
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.signals import Interrupted, Signals
from trials.records import Ended, Record
from trials.spec import LOG


@contextmanager
def scratch_session(
    loaded: LoadedConfig,
    terminal: Terminal,
    trial_ids: Sequence[str],
    inputs: Inputs | None = None,
    node: EmbeddedNode | None = None,
) -> Iterator[ClusterSession]:
    """Reads and checks the inputs, unless they are given."""
    with ExitStack() as stack:
        config = loaded.config
        parent = config.output_dir / config.name
        for new in reversed([each for each in (parent, *parent.parents) if not each.exists()]):
            stack.callback(_remove_if_empty, new)
        folder = SweepFolder.create(config.output_dir, config.name)  # Without a ledger, it is not listed.
        store = ArtifactStore(folder, config.storage, config.keep_models, terminal.warn)
        stack.callback(_remove, store, folder, trial_ids)
        store.open()
        if inputs is None:
            inputs = Inputs(loaded, store.inputs)
            inputs.check(terminal.warn)
        stack.enter_context(terminal.redirected_to(folder.driver_log))
        yield stack.enter_context(open_session(loaded, inputs, store, node))


def run_to_the_end(
    controller: Controller, session: ClusterSession, signals: Signals, terminal: Terminal
) -> None:
    with signals.deferred():
        run_attempts(_ShowingStacks(controller, terminal), session, signals, terminal.warn)
    if signals.received:
        raise Interrupted(128 + signals.received)
    if controller.stopping == ("interrupted", reason := signals.deadline.reason):
        advice = "Run it again to go on, or raise search.max_minutes"
        raise Interrupted(1, f"Stopped: {reason}, and a job on the workers had not ended. {advice}.")


class _ShowingStacks:
    """Wraps a controller, and prints a hung job's stacks, since the job's own log is not kept."""

    def __init__(self, controller: Controller, terminal: Terminal) -> None:
        self._controller = controller
        self._terminal = terminal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._controller, name)

    def on_records(self, attempt: Attempt, records: Sequence[Record]) -> bool:
        for record in records:
            if isinstance(record, Ended) and record.stacks:
                job = f"the {attempt.job.replace('_', ' ')} job ({attempt.trial.id})"
                self._terminal.warn(f"{job} is killed, because {record.cause}.\n{record.stacks}")
        return self._controller.on_records(attempt, records)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove(store: ArtifactStore, folder: SweepFolder, trial_ids: Sequence[str]) -> None:
    store.close()
    with suppress(OSError):
        for trial_id in trial_ids:
            store.storage.discard(store.trial(trial_id) / LOG)
    for path in (store.storage.root, folder.path):
        shutil.rmtree(path, ignore_errors=True)
