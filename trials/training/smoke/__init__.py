"""Takes one step, one evaluation and one save on a few rows, to see whether a setting runs at all."""
