"""The sweep's YAML config: its keys, its search space, and how a file becomes checked settings."""
