"""Holds the Trainers of tasks for which the stock one is not enough. These modules import torch."""
