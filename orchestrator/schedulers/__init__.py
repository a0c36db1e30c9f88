"""Decides which trials to stop, retry or mutate. `config.schema.registries` names the schedulers."""

from pkgutil import resolve_name

from orchestrator.config.schema.registries import SCHEDULERS
from orchestrator.config.schema.sections import SchedulerConfig
from orchestrator.schedulers.base import Scheduler


def make_scheduler(config: SchedulerConfig) -> Scheduler:
    return resolve_name(SCHEDULERS[config.type])(config)
