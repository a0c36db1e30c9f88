"""The `predict` command: a file of rows in, a file of results out, resumable in between."""
