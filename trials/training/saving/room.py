"""Moves the scoring of a merged model to the host, if the device that trained its adapter cannot hold it."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from trials.spec import TrialSpec

MAX_SHARE_FOR_WEIGHTS = 0.9  # The rest is for the rows.


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def lacks_room(spec: TrialSpec, folder: Path) -> bool:
    room = spec.memory.limit_bytes or math.inf
    if spec.gpus and torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        room = min(room, free, total * spec.gpus)
    return weight_bytes(folder) > room * MAX_SHARE_FOR_WEIGHTS


def on_host(spec: TrialSpec) -> TrialSpec:
    """Drops the limit, which is the device's. The host has held these weights for their merge."""
    return replace(spec, gpus=0, memory=replace(spec.memory, limit_bytes=None))
