"""Lets every trial train to its end."""

from orchestrator.schedulers.base import Scheduler


class FifoScheduler(Scheduler):
    compares_trials = False
