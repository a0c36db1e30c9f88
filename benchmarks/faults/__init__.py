"""Disturbs sweeps and `retrain` with seeded faults, and compares them with undisturbed ones."""
