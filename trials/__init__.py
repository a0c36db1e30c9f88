"""The workers: everything that runs inside a trial."""
