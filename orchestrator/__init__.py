"""The head node: configs, the sweep driver, tracking and reports."""
