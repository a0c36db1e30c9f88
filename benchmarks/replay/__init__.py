"""Replays the search against recorded learning curves, and records such curves."""
