"""Plays whole sweeps through the controller and a real ledger, with made-up scores in place of training."""

import json

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.config.loader import load_config
from orchestrator.ledger.event_log import Ledger
from orchestrator.ledger.events import SweepStarted
from orchestrator.ledger.sweep_dir import SweepFolder
from orchestrator.search.earlier_sweeps import earlier_scores
from orchestrator.search.warm_start import first_settings
from orchestrator.sweep.controller import SweepController
from orchestrator.sweep.resume import as_begun
from orchestrator.sweep.takeover import origin, take_over
from trials.records import Ended, Evaluated, Progress, Started, Tested

EPOCH = 100


def configured(folder, parameters, **config):
    defaults = {"task": "script:build", "metric": {"name": "quality", "goal": "maximize"}}
    (folder / "x.yaml").write_text(json.dumps({**defaults, **config, "parameters": parameters}, indent=1))
    return load_config(folder / "x.yaml")


def progress(examples, settled=8, fraction_done=0.5, **metrics):
    return Progress(examples, examples // 10, fraction_done, settled, 1, "exact", metrics)


def training(scores, batch_size=10):
    """The records of a trial with one score for each epoch."""
    records = [Started(batch_size, 42, {"device": "cpu"})]
    for epoch, score in enumerate(scores, start=1):
        records.append(progress(epoch * EPOCH, eval_quality=score))
        records.append(Evaluated(score, epoch * EPOCH, epoch == len(scores), max(scores[:epoch]), EPOCH))
    return [*records, Ended("completed")]


def collapse():
    return [
        Started(10, 42, {}),
        progress(0, settled=2),
        Ended("collapsed", "only 2 rows fit", advice="Raise the limit"),
    ]


class Play:
    def __init__(self, loaded, folder=None, inputs=None, evidence=None):
        self.folder = folder or SweepFolder.create(loaded.config.output_dir, loaded.config.name)
        self.ledger = Ledger(self.folder.ledger)
        self.state = self.ledger.state
        self.loaded = loaded = as_begun(loaded, self.state)
        take_over(loaded, self.folder, self.ledger)
        first = first_settings(loaded, self.state)
        evidence = self.state.evidence or evidence or {"earlier": earlier_scores(loaded, inputs or {})}
        more = {"evidence": evidence, "written": loaded.written_forms(), **origin(loaded)}
        started = SweepStarted(loaded.resolved(), inputs or {}, first, 400, **more)
        store = ArtifactStore(self.folder, loaded.config.storage, loaded.config.keep_models, print)
        self.controller = self.begin(started, store)
        self.launched = []

    def begin(self, started, store):
        self.ledger.append(started)
        return SweepController(self.loaded, self.ledger, store)

    def checks(self, attempt):
        return [Tested({"quality": 0.5}), Ended("completed")]

    def run(self, records_of, max_records=None):
        """One attempt at a time. With `max_records`, it stops dead after that many, as if killed."""
        while attempt := self.controller.next_attempt():
            self.launched.append((attempt.trial.id, attempt.job))
            for record in records_of(attempt.trial) if attempt.job == "train" else self.checks(attempt):
                if max_records is not None and (max_records := max_records - 1) < 0:
                    return self
                if not self.controller.on_records(attempt, [record]):
                    break
        self.controller.close()
        return self

    def resumed(self, loaded=None):
        self.ledger.close()
        return type(self)(loaded or self.loaded, self.folder)

    def results(self):
        return [(trial.params, trial.outcome, trial.score) for trial in self.state.trials.values()]
