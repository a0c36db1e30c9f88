"""Opens a temporary cluster session, for `plan` and for scoring. It has no ledger and leaves no files."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.session import ClusterSession, open_session
from orchestrator.cluster.tune_backend import Controller, run_attempts
from orchestrator.config.loader import LoadedConfig
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.preflight.inputs import Inputs
from orchestrator.report.terminal import Terminal
from orchestrator.signals import Interrupted, Signals
from trials.spec import LOG


@contextmanager
def scratch_session(
    loaded: LoadedConfig, terminal: Terminal, trial_ids: Sequence[str], is_checked: bool = False
) -> Iterator[ClusterSession]:
    with ExitStack() as stack:
        config = loaded.config
        folder = SweepFolder.create(config.output_dir, config.name)  # Without a ledger, it is not listed.
        store = ArtifactStore(folder, config.storage, config.keep_models, terminal.warn)
        stack.callback(_remove, store, folder, trial_ids)
        store.open()
        inputs = Inputs(loaded, store.inputs)
        if not is_checked:
            inputs.check(terminal.warn)
        stack.enter_context(terminal.redirected_to(folder.driver_log))
        yield stack.enter_context(open_session(loaded, inputs, store))


def run_to_the_end(
    controller: Controller, session: ClusterSession, signals: Signals, terminal: Terminal
) -> None:
    with signals.deferred():
        run_attempts(controller, session, signals, terminal.warn)
    if signals.received:
        raise Interrupted(signals.received)


def _remove(store: ArtifactStore, folder: SweepFolder, trial_ids: Sequence[str]) -> None:
    store.close()
    with suppress(OSError):
        for trial_id in trial_ids:
            store.storage.discard(store.trial(trial_id) / LOG)
    for path in (store.storage.root, folder.path):
        shutil.rmtree(path, ignore_errors=True)
