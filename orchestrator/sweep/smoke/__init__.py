"""Tries each distinct setting on a few rows before any trial, and refuses what would not run."""
