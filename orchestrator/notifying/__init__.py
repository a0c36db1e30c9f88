"""Tells people how a job has ended, through Apprise."""
