"""Turns a W&B sweep file into a config. It imports neither torch nor transformers, and so is quick."""
