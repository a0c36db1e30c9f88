"""Registered models import `Served` from here, so this module must stay."""

from trials.prediction.serving import Served

__all__ = ["Served"]
