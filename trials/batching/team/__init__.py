"""Spreads each batch over several workers."""

from trials.batching.team.group import Team

__all__ = ["Team"]
