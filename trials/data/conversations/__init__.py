"""Reads conversations, prompts and replies from the layouts that people save them in."""
