"""Work on the cluster that is no sweep, and leaves no files."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from orchestrator.config.loading import LoadedConfig
from orchestrator.report.terminal import Terminal
from orchestrator.sweep.folder import SweepFolder
from orchestrator.sweep.inputs import Inputs
from orchestrator.sweep.signals import Interrupted, Signals
from orchestrator.sweep.site import Site, open_site
from orchestrator.sweep.stores import Store
from orchestrator.sweep.tuning import Director, run_attempts
from trials.spec import LOG


@contextmanager
def errand(
    loaded: LoadedConfig, terminal: Terminal, trial_ids: Sequence[str], is_checked: bool = False
) -> Iterator[Site]:
    with ExitStack() as stack:
        # It has no ledger, so nothing takes it for a sweep.
        folder = SweepFolder.create(loaded.config.output_dir, loaded.config.name)
        store = Store(loaded, folder, terminal.warn)
        stack.callback(_remove, store, folder, trial_ids)
        store.open()
        inputs = Inputs(loaded, store.inputs)
        if not is_checked:
            inputs.check()
            for warning in inputs.warnings:
                terminal.warn(warning)
        stack.enter_context(terminal.noise_to(folder.driver_log))
        yield stack.enter_context(open_site(loaded, inputs, store))


def run_to_the_end(director: Director, site: Site, signals: Signals, terminal: Terminal) -> None:
    with signals.deferred():
        run_attempts(director, site, signals, terminal.warn)
    if signals.received:
        raise Interrupted(signals.received)


def _remove(store: Store, folder: SweepFolder, trial_ids: Sequence[str]) -> None:
    store.close()
    with suppress(OSError):
        for trial_id in trial_ids:
            store.storage.discard(store.trial(trial_id) / LOG)
    for path in (store.storage.root, folder.path):
        shutil.rmtree(path, ignore_errors=True)
