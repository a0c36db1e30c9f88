"""Decides when and where each attempt runs, on GPUs of its own or on shared ones."""
