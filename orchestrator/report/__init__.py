"""Shows a sweep in the terminal and as an HTML report."""
