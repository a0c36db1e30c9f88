"""Checks that splitting a batch changes nothing, and finds how to split it and weight the parts."""
