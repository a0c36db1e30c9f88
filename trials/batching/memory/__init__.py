"""Measures and limits memory, and recognises out-of-memory errors."""
