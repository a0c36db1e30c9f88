"""The two ways in which memory can end a run, and the one in which another rank can."""

from dataclasses import dataclass


@dataclass(eq=False)
class BatchCollapsed(Exception):
    """Fewer rows fit in one pass than `min_batch_size`."""

    settled_batch_size: int
    min_batch_size: int
    length: int | None  # None when the model does not fit even without rows
    cause: str

    def __post_init__(self) -> None:
        super().__init__(self.settled_batch_size, self.min_batch_size, self.length, self.cause)

    @property
    def finding(self) -> str:
        """What fits, and at which length."""
        if self.length is None:
            return "no row fits: the weights, gradients and optimizer step already fill the memory"
        if self.settled_batch_size == 0:
            return f"a row of length {self.length} does not fit even alone"
        fit = "row fits" if self.settled_batch_size == 1 else "rows fit"
        return (
            f"only {self.settled_batch_size} {fit} at length {self.length}, "
            f"under the minimum of {self.min_batch_size}"
        )

    def __str__(self) -> str:
        return f"{self.finding} ({self.cause})"


@dataclass(eq=False)
class CannotSplit(Exception):
    """The batch does not fit whole, and running it in parts would change the result."""

    batch_size: int
    rows_that_fit: int
    evidence: str

    def __post_init__(self) -> None:
        super().__init__(self.batch_size, self.rows_that_fit, self.evidence)

    def __str__(self) -> str:
        return (
            f"A batch of {self.batch_size} does not fit whole (about {self.rows_that_fit} rows do), and it "
            f"cannot be split exactly: {self.evidence}. Class weights, BatchNorm, router losses and "
            "in-batch negatives do this. The ways out: (1) give the Trainer a count_loss_items(inputs) "
            "method, if the loss is a weighted mean; (2) give it encode_rows(model, inputs) and "
            "loss_from_encodings(model, encodings, inputs), for gradient caching; (3) lower the real batch, "
            "which a sweep does with `memory.on_oom: shrink`; (4) accept the approximation with "
            '`memory.allow_inexact: true`, or splitting="always" in a script.'
        )


@dataclass(eq=False)
class TeammateFailed(Exception):
    """Another rank of the team raised an error, or is gone."""

    rank: int | None  # None when the connection was lost, which does not tell who left
    error: str

    def __post_init__(self) -> None:
        super().__init__(self.rank, self.error)

    def __str__(self) -> str:
        if self.rank is None:
            return f"The connection to another rank was lost: {self.error}"
        return f"Rank {self.rank} failed with {self.error}"


def cannot_share(evidence: str) -> ValueError:
    """Not a CannotSplit, because no smaller batch would cure it."""
    return ValueError(
        f"Several workers split every batch, and this loss cannot be split exactly: {evidence}. Use one "
        "worker; or give the Trainer count_loss_items(inputs), or encode_rows(model, inputs) and "
        "loss_from_encodings(model, encodings, inputs); or accept the approximation with "
        '`memory.allow_inexact: true`, or splitting="always" in a script.'
    )


def step_bypassed(trainer_name: str) -> TypeError:
    return TypeError(
        f"{trainer_name}.training_step replaces AutoBatchMixin's, so no batch would be fitted to memory. "
        "Move it to a Trainer subclass that comes after the mixin: class Mine(AutoBatchMixin, MyTrainer)"
    )
