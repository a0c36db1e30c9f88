"""Reports, checkpoints and saves a running trial."""
