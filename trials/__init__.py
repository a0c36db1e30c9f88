"""Holds everything that runs on a worker, and the plain data that the head node shares with it."""
