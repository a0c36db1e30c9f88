"""Keeps what a script does inside its job: its files, its pushes, its tracker's runs and its device."""
