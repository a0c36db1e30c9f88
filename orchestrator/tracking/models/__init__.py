"""Stores, loads and promotes registered models, and records each decision about them."""
