"""Runs one trial in this process: builds its Trainer, trains it and reports."""
