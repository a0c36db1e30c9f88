"""Defines the commands. Each does its own heavy imports, so that --help is quick."""
