"""Keeps the import path that registered models use."""
