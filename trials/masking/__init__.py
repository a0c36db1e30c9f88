"""Finds secrets and masks them. It needs only the standard library, since a log's filter imports it."""
