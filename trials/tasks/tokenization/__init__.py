"""Turns texts and conversations into tokens."""
