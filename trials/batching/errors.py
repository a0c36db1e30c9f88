"""Defines the errors with which lack of memory, or another rank, ends a run."""

from dataclasses import dataclass


class _Picklable(Exception):
    def __post_init__(self) -> None:
        super().__init__(*vars(self).values())  # Pickle rebuilds an exception from its `args`.


@dataclass(eq=False)
class BatchCollapsed(_Picklable):
    """Reports that fewer rows fit in a micro-batch than `min_batch_size`.

    Args:
        settled_batch_size: The number of rows that fit.
        min_batch_size: The required minimum.
        length: The sequence length that was tried, or None if the model does not fit even without rows.
        cause: Why more rows do not fit, usually the text of the out-of-memory error.
        rescue: A sentence on what activation checkpointing reached or would reach, if it has any bearing.
    """

    settled_batch_size: int
    min_batch_size: int
    length: int | None
    cause: str
    rescue: str = ""

    @property
    def finding(self) -> str:
        """Says how many rows fit, and at which length."""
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
        return f"{self.finding} ({self.cause})" + (self.rescue and f". {self.rescue}")


@dataclass(eq=False)
class CannotSplit(_Picklable):
    """Reports that the batch does not fit whole, and that micro-batches would change the result.

    Args:
        batch_size: The requested batch size.
        rows_that_fit: The largest batch that was seen to fit whole, over all workers.
        evidence: Why the batch cannot be split.
        rescue: A sentence on what activation checkpointing reached or would reach, if it has any bearing.
    """

    batch_size: int
    rows_that_fit: int
    evidence: str
    rescue: str = ""

    def __str__(self) -> str:
        return (
            f"A batch of {self.batch_size} does not fit whole (about {self.rows_that_fit} rows do), and it "
            f"cannot be split exactly: {self.evidence}. Class weights, BatchNorm, router losses and "
            f"in-batch negatives do this. {self.rescue and f'{self.rescue}. '}"
            "The ways out: (1) give the Trainer a count_loss_items(inputs) "
            "method, if the loss is a weighted mean; (2) give it encode_rows(model, inputs) and "
            "loss_from_encodings(model, encodings, inputs), for gradient caching; (3) lower the real batch, "
            "which a sweep does with `memory.on_oom: shrink`; (4) accept the approximation with "
            '`memory.allow_inexact: true`, or splitting="always" in a script.'
        )


@dataclass(eq=False)
class TeammateFailed(_Picklable):
    """Reports that another rank of the team raised an error or is gone.

    Args:
        rank: The rank that failed, or None after a lost connection, which does not tell who left.
        error: The text of the error.
    """

    rank: int | None
    error: str

    def __str__(self) -> str:
        if self.rank is None:
            return f"The connection to another rank was lost: {self.error}"
        return f"Rank {self.rank} failed with {self.error}"


def cannot_share(evidence: str) -> ValueError:
    """Returns the error for an unsplittable loss in a team. Unlike CannotSplit, no smaller batch cures it."""
    return ValueError(
        f"Several workers split every batch, and this loss cannot be split exactly: {evidence}. Use one "
        "worker; or give the Trainer count_loss_items(inputs), or encode_rows(model, inputs) and "
        "loss_from_encodings(model, encodings, inputs); or accept the approximation with "
        '`memory.allow_inexact: true`, or splitting="always" in a script.'
    )
