"""Checks that a reloaded model gives the validation results which were measured when it was saved.

Training pays nothing for this: the reference is taken from the evaluation that gave the score.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from trials.records import Caveat, Rejected
from trials.spec import TrialSpec
from trials.training.saving.private_trainer import has_own_saving
from trials.training.saving.weights import checksum

# These relative tolerances allow for merged adapters, other micro-batches and another device.
FULL_PRECISION, TF32, LOW_PRECISION = 1e-3, 5e-3, 3e-2
# Rounding flips a few predictions, and a metric jumps with each. More than this share is another model.
FLIPPED_SHARE, FLIPPED_SHARE_IN_LOW_PRECISION = 0.05, 0.5
# A small cross-entropy is exponential in the logits, so in 16 bits their rounding moves it by a tenth.
LOSS_ROUNDING = 0.01
VALUES_SAMPLED = 128
# A random evaluation is repeated. By Student's t, a sound model is this far off once in 5,000 times.
MAX_DRAWS, DEVIATIONS = 8, 7.5

_NO_SCRIPTS = ("trials.", "transformers.")
_ADVICE = (
    "All that training changes must be in the model's state dict or its adapters, and the build function "
    "must give the same model and validation data each time"
)

Metrics = dict[str, float]


@dataclass(frozen=True)
class Reference:
    """Holds what a model's best evaluation measured. `score.json` stores the fields."""

    metrics: Metrics  # the objective and the losses
    predictions: list[float]  # a sample, which is empty if the evaluation kept none
    tolerance: float
    checksum: float  # of the weights while they were evaluated, for a Trainer may swap them
    position: dict[str, Any]  # of Trainer's state, which a loss may depend on
    is_exact: bool  # False if the results depend, or may depend, on how the batches were split
    has_outside_weights: bool  # the optimizer trains some that are no part of the model
    own_state: dict[str, float]

    @classmethod
    def of(
        cls, trainer: Any, metrics: Metrics, spec: TrialSpec, is_exact: bool, evaluated: float | None
    ) -> "Reference":
        names = (f"eval_{spec.metric}", *loss_names(trainer))
        own = set(map(id, trainer.model.parameters()))
        groups = getattr(trainer.optimizer, "param_groups", [])
        return cls(
            {name: metrics[name] for name in names if math.isfinite(metrics.get(name, math.nan))},
            list(trainer.sampled_predictions),
            _tolerance(trainer),
            checksum(trainer.model) if evaluated is None else evaluated,
            {name: getattr(trainer.state, name) for name in ("global_step", "epoch", "max_steps")},
            is_exact,
            any(id(each) not in own for group in groups for each in group["params"]),
            _own_state(trainer),
        )


def loss_names(trainer: Any) -> list[str]:
    sets, loss = trainer.eval_dataset, getattr(trainer, "checked_loss", "loss")
    return [f"eval_{name}_{loss}" for name in sets] if isinstance(sets, dict) else [f"eval_{loss}"]


def sample_of(predictions: Any) -> list[float]:
    """Returns evenly spread values of an evaluation's predictions, however they are nested."""
    arrays = list(_arrays(predictions))[:VALUES_SAMPLED]
    counts = (min(each.size, VALUES_SAMPLED // len(arrays)) for each in arrays)
    return [
        float(numpy.nan_to_num(value))
        for array, count in zip(arrays, counts, strict=True)
        for value in array.flat[numpy.linspace(0, array.size - 1, count).astype(int)]
    ]


def verify(
    trainer: Any, evaluate: Callable[[], Metrics], reference: Reference, spec: TrialSpec
) -> Caveat | Rejected | None:
    """Evaluates the reloaded model in `trainer`. Returns None if it is the model that was scored."""
    for name, value in reference.position.items():
        setattr(trainer.state, name, value)
    is_custom, tolerance = spec.splits is None, max(reference.tolerance, _tolerance(trainer))
    has_same_weights = checksum(trainer.model) == reference.checksum
    has_lost_state = reference.has_outside_weights or _own_state(trainer) != reference.own_state
    if is_custom and not (has_same_weights or has_own_saving(trainer)):
        tolerance /= 100  # The weights should have come back as they were, so rounding is no excuse.
    wanted, found = reference.metrics, evaluate()
    differing = [name for name in wanted if not _is_close(wanted[name], found.get(name, math.nan), tolerance)]
    if not differing:
        return None
    name, losses = differing[0], [each for each in loss_names(trainer) if each in wanted]
    value = found.get(name, math.nan)
    predictions = list(trainer.sampled_predictions)
    has_same_predictions = _mostly_agree(reference.predictions, predictions, tolerance)
    if is_custom and (draws := _random_draws(evaluate, found, losses or differing, wanted)):
        if has_same_weights and all(_could_be_drawn(wanted[each], draws[each]) for each in draws):
            return None
        is_excused = False
    elif tolerance == LOW_PRECISION and not is_custom and (off := set(differing) & set(losses)):
        is_near = all(abs(wanted[each] - found.get(each, math.nan)) <= LOSS_ROUNDING for each in off)
        is_excused = is_near and has_same_predictions
    elif set(differing) & set(losses):
        # A script's loss may have state or weights of its own, which no user of the model needs.
        is_excused = is_custom and has_same_weights and has_same_predictions
        if is_excused and name == f"eval_{spec.metric}":
            is_excused = name in losses and (
                _are_the_same_scores(reference.predictions, predictions, tolerance)
                or (has_lost_state and _runs(trainer.model, evaluate))
            )
    else:
        # A metric jumps with one flipped prediction, and a script's may have state of its own.
        has_evidence = bool(losses or reference.predictions)
        is_excused = has_same_predictions if has_evidence else _is_close(wanted[name], value, FLIPPED_SHARE)
        # Sampled generation gives other predictions each time, as the repeated evaluation has shown.
        are_sampled = not _mostly_agree(predictions, trainer.sampled_predictions, tolerance)
        is_excused = is_excused or (are_sampled and has_same_weights)
    finding = (
        f"its saved model gives a validation {name.removeprefix('eval_')} of {value:.5g} when it is loaded "
        f"again, where the trained one gave {wanted[name]:.5g}"
    )
    if is_excused:
        return Caveat(f"{finding}. All else agrees, so the cause is rounding or lies outside the model")
    is_inexact = not reference.is_exact or trainer.exactness == "approximate"
    if is_inexact and (has_same_weights or not is_custom):
        return Caveat(f"{finding}. Split batches may be the cause, so the model could not be checked")
    return Rejected(f"{finding}. {_ADVICE}" if is_custom else finding, depends_on_code=is_custom)


def _own_state(trainer: Any) -> dict[str, float]:
    """Sums up the other modules and the numbers that a Trainer subclass keeps, such as a moving teacher."""
    own = (each for each in type(trainer).__mro__ if not each.__module__.startswith(_NO_SCRIPTS))
    methods = [method for each in own for method in vars(each).values() if hasattr(method, "__code__")]
    names = {name for method in methods for name in method.__code__.co_names if name[0] != "_"}
    state = {}
    for name, value in vars(trainer).items():
        if isinstance(value, torch.nn.Module) and name not in ("model", "model_wrapped"):
            state[name] = checksum(value)
        elif name in names and type(value) in (int, float) and math.isfinite(value):
            state[name] = value
    return state


def _runs(model: Any, evaluate: Callable[[], Metrics]) -> bool:
    """Returns whether the evaluation uses this model at all, and not only a moving average of it."""
    called: set[Any] = set()
    hooks = [each.register_forward_pre_hook(lambda module, _: called.add(module)) for each in model.modules()]
    evaluate()
    for hook in hooks:
        hook.remove()
    return bool(called)


def _random_draws(
    evaluate: Callable[[], Metrics], first: Metrics, names: list[str], wanted: Metrics
) -> dict[str, list[float]]:
    """Repeats an evaluation until its results surround the wanted ones. Returns none if they never vary."""
    draws = {name: [first.get(name, math.nan)] for name in names}
    for _ in range(MAX_DRAWS - 1):
        again = evaluate()
        for name, values in draws.items():
            values.append(again.get(name, math.nan))
        if all(_is_close(values[0], values[1], 1e-6) for values in draws.values()):
            return {}
        if all(min(values) <= wanted[name] <= max(values) for name, values in draws.items()):
            break
    return draws


def _could_be_drawn(value: float, draws: list[float]) -> bool:
    if not all(map(math.isfinite, draws)):
        return False
    mean = statistics.fmean(draws)
    return abs(value - mean) <= DEVIATIONS * statistics.stdev(draws) or _is_close(value, mean, FULL_PRECISION)


def _mostly_agree(wanted: list[float], found: list[float], tolerance: float) -> bool:
    if len(wanted) != len(found) or not wanted:
        return len(wanted) == len(found)
    share = 1 - numpy.isclose(found, wanted, rtol=tolerance, atol=tolerance).mean()
    return share <= (FLIPPED_SHARE_IN_LOW_PRECISION if tolerance == LOW_PRECISION else FLIPPED_SHARE)


def _are_the_same_scores(wanted: list[float], found: list[float], tolerance: float) -> bool:
    """Whole numbers are chosen classes or tokens, which may agree although the logits differ."""
    are_scores = not all(each.is_integer() for each in wanted)
    return are_scores and numpy.allclose(found, wanted, rtol=tolerance, atol=tolerance)


def _is_close(one: float, other: float, tolerance: float) -> bool:
    return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)


def _tolerance(trainer: Any) -> float:
    args = trainer.args
    is_mixed = args.bf16 or args.fp16 or args.bf16_full_eval or args.fp16_full_eval
    if is_mixed or any(each.element_size() < 4 for each in trainer.model.parameters()):
        return LOW_PRECISION
    return FULL_PRECISION if args.device.type == "cpu" else TF32


def _arrays(node: Any) -> Iterator[numpy.ndarray]:
    if isinstance(node, Mapping | list | tuple):
        for each in node.values() if isinstance(node, Mapping) else node:
            yield from _arrays(each)
    elif isinstance(node, numpy.ndarray) and node.dtype.kind in "biuf":
        yield node
