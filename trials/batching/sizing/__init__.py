"""Finds the micro-batch size that fits, and checks that splitting is exact."""
