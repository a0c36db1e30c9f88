"""Builds a custom Trainer's tiny model, which misbehaves as the `behaviour` parameter says."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import torch
from torch import nn
from transformers import TrainerCallback

FAULT_STEP = 14
SCRIPTED_SCORES = {"peaks": [0.2, 0.99, 0.1], "climbs": [0.3, 0.6, 0.98]}


def hang_if_told(sign):
    """Hangs with the GIL held. The file holds how many more times."""
    with contextlib.suppress(FileNotFoundError):
        taken = sign.rename(sign.with_name(f"{sign.name}.taken"))
        if (left := int(taken.read_text() or 1) - 1) > 0:
            sign.write_text(str(left))
        while True:  # A signal ends the sleep.
            ctypes.PyDLL(None).sleep(10_000)


class HeldOutRows(torch.utils.data.Dataset):
    def __init__(self, signs):
        self.rows, self.signs = rows(40, 2), signs

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if (self.signs / "hang-in-test").exists() and (self.signs / "trained").exists():
            hang_if_told(self.signs / "hang-in-test")
        return self.rows[index]


class Model(nn.Module):
    def __init__(self, behaviour, dropout, fits):
        super().__init__()
        self.behaviour, self.fits = behaviour, fits
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 2))
        self.register_buffer("epochs_done", torch.zeros((), dtype=torch.long))

    def forward(self, x, labels):
        if len(x) > self.fits:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if self.behaviour == "starves_nccl" and len(x) > 4:
            raise RuntimeError("NCCL error: Cuda failure 2 'out of memory'")
        if self.behaviour == "fills_the_host" and len(x) > 8:
            hog = []
            while len(hog) < int(os.environ["HOG_GB"]) * 4:
                hog.append(bytearray(b"x") * 250_000_000)
                time.sleep(0.2)
        if self.behaviour == "needs_memory" and self.training:
            x = x[:, :, None].expand(-1, -1, 2**18).clone().mean(-1)  # 4 MB a row
        if self.behaviour == "grows" and self.epochs_done >= 20:
            (self.signs / "neighbour").touch()
            torch.zeros(30_000_000, dtype=torch.uint8)
        logits = self.layers(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Script(TrainerCallback):
    def __init__(self, settings):
        self.lock = threading.Lock()  # It cannot be pickled, so it has to be made in the worker.
        self.behaviour = settings.get("behaviour", "fine")
        self.signs = Path(settings["model.signs"])
        self.name = f"{self.behaviour}-{settings.get('twin', 0)}"

    def on_epoch_end(self, args, state, control, model, **kwargs):
        model.epochs_done += 1

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step >= FAULT_STEP and (self.signs / f"hold-{self.name}").exists():
            (self.signs / f"held-{self.name}").write_text(os.environ.get("NODE_NAME", ""))
            time.sleep(2)
        if (self.signs / "slow").exists():
            time.sleep(0.5)
            hang_if_told(self.signs / "hang-any")
        if self.behaviour == "waits_for_a_neighbour" and not (self.signs / "neighbour").exists():
            time.sleep(0.3)
        if state.global_step >= FAULT_STEP:
            hang_if_told(self.signs / f"hang-{self.name}")
        if state.global_step == FAULT_STEP:
            self._misbehave(model)

    def _misbehave(self, model):
        if (self.signs / "hang-in-test").exists():  # The smoke test does not get this far.
            (self.signs / "trained").touch()
        if self.behaviour == "raises":
            raise KeyError("a bug in the script")
        if self.behaviour == "diverges":
            model.layers[0].weight.data.fill_(float("nan"))
        if self.behaviour == "always_killed" or self._is_first("killed_once"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self._is_first("loses_its_worker"):
            os.kill(int(multiprocessing.current_process().name.removeprefix("trial of ")), signal.SIGKILL)
            time.sleep(60)
        if self._is_first("poisons_the_device"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def _is_first(self, behaviour):
        if self.behaviour != behaviour:
            return False
        try:
            (self.signs / behaviour).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def rows(count, seed):
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"x": x, "labels": int(x[0] + x[1] * x[2] > 0)} for x in points]


def build(settings):
    behaviour = settings.get("behaviour", "fine")
    fits = {"splits": 5, "collapses": 2}.get(behaviour, 1000)
    if behaviour == "tight_on_one_node" and os.environ.get("NODE_NAME") == "large":
        fits = 4
    if "data.files.note" in settings:
        assert Path(settings["data.files.note"]).read_text() == Path("beside.txt").read_text() == "shipped"
    model = Model(behaviour, settings.get("model.dropout", 0.2), fits)
    model.signs = Path(settings["model.signs"])

    def compute_metrics(prediction):
        margins = prediction.predictions[:, 1] - prediction.predictions[:, 0]
        quality = float(torch.tensor(margins * (2 * prediction.label_ids - 1)).sigmoid().mean())
        if behaviour in SCRIPTED_SCORES:
            quality = SCRIPTED_SCORES[behaviour][int(model.epochs_done) - 1]
        return {"recall@10": quality, "side": float("nan")}

    return {
        "model": model,
        "train_dataset": rows(153, 0),
        "eval_dataset": rows(40, 1),
        "test_dataset": HeldOutRows(model.signs),
        "compute_metrics": compute_metrics,
        "callbacks": [Script(settings)],
    }
