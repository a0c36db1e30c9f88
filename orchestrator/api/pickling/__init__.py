"""Turns a function in the caller's memory into a task that other processes can run."""
