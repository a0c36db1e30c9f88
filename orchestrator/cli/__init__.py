"""The commands. Each does its heavy imports itself, so that --help is quick."""
