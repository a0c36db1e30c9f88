"""Defines what a check finds, and on which machine."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "measured", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Machine:
    """Describes the devices that torch can use. Without `gpus`, the checks run on the CPU."""

    gpus: tuple[str, ...] = ()  # Each is an entry of CUDA_VISIBLE_DEVICES.
    device_name: str = "CPU"
    free_bytes: int = 0  # on the first GPU
    has_bf16: bool = True

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"


@dataclass(frozen=True)
class Result:
    status: Status
    detail: str
    advice: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""  # A failed process's last output outlives the temporary folder here.


@dataclass(frozen=True)
class Row:
    check: str
    host: str
    device: str
    seconds: float
    result: Result
