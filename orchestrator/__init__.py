"""Runs on the head node: reads configs, drives sweeps, and tracks and reports them."""
