"""The ways to draw a trial's values, each on one of Optuna's samplers."""
