"""Runs a sweep on Ray Tune, and keeps its ledger."""
