"""Runs the scheduled job: it sweeps, compares the winner with the champion, and promotes it if better."""
