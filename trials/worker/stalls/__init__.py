"""Notices a job that hangs."""
