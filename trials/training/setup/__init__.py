"""Builds a trial's Trainer."""
