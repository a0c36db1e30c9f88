"""Makes every call to MLflow: for sweeps' runs, for registered models, and to serve the UI."""
