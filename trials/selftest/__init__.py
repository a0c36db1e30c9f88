"""Checks and times one machine. It needs only torch, transformers and accelerate."""
