"""Whatever ends one rank's run ends them all, and none hangs."""

import os

import pytest
import torch
from transformers import TrainerCallback

from tests.trials.batching.losses import Weighted, mixed
from tests.trials.batching.ranks import on_ranks
from tests.trials.batching.support import OomInjector, make_rows, make_trainer, over
from trials.batching import BatchCollapsed, CannotSplit, TeammateFailed
from trials.batching.team import collectives

EVALUATING = {"args": {"eval_strategy": "steps", "eval_steps": 2}, "eval_dataset": make_rows("bert", 20, 1)}
PLACES = {"probing": {}, "a step": {"from_step": 3}, "evaluation": {"phase": "evaluation"}}


def train_short(team, folder, most_by_rank, oom, **options):
    trainer = make_trainer(folder, team=team, **EVALUATING | options)
    OomInjector(trainer, over(most_by_rank[team.rank]), **oom)
    try:
        trainer.train()
    except Exception as error:
        assert team.broadcast(team.rank) == 0  # the team is still in step
        return error, trainer.settled_batch_size
    return None, trainer.settled_batch_size


@pytest.mark.parametrize(("place", "fitting"), [("probing", 2), ("a step", 2), ("evaluation", 0)])
def test_a_collapse_on_one_rank_is_a_collapse_on_all(tmp_path, place, fitting):
    for error, settled in on_ranks(2, train_short, tmp_path, [16, fitting], PLACES[place], min_batch_size=4):
        assert isinstance(error, BatchCollapsed)
        assert (error.settled_batch_size, settled) == (fitting, 8 if place == "evaluation" else 2)


def test_the_floor_is_held_against_the_share(tmp_path):
    assert on_ranks(2, train_short, tmp_path, [8, 8], {}, min_batch_size=12) == [(None, 8)] * 2


def test_all_ranks_are_told_the_same_batch_that_fits_whole(tmp_path):
    for error, settled in on_ranks(3, train_short, tmp_path, [16, 5, 3], {}, splitting="never"):
        assert isinstance(error, CannotSplit)
        assert (error.batch_size, error.rows_that_fit, settled) == (16, 9, 3)


@pytest.mark.parametrize("place", PLACES)
def test_an_error_on_one_rank_is_named_on_the_others(tmp_path, place):
    oom = PLACES[place] | {"message": "shape mismatch"}
    (heard, _), (own, _) = on_ranks(2, train_short, tmp_path, [16, 0], oom)
    assert (type(own), str(own)) == (RuntimeError, "shape mismatch")
    assert (type(heard), str(heard)) == (TeammateFailed, "Rank 1 failed with RuntimeError: shape mismatch")


def train_weighted(team, folder):
    trainer = make_trainer(folder, cls=mixed(Weighted), team=team)
    OomInjector(trainer, over(1 if team.rank == 0 else 16))  # too little for the check
    trainer.train()


def test_an_unsplittable_loss_is_refused_even_by_a_rank_that_could_not_check_it(tmp_path):
    for error in on_ranks(2, train_weighted, tmp_path):
        assert isinstance(error, ValueError)
        assert "Several workers split every batch, and this loss cannot be split exactly" in str(error)


def train_with_a_callback(team, folder, culprit, action):
    class Meddler(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if team.rank == culprit and state.global_step == 10:
                action(trainer)
            team.broadcast("go on")

    trainer = make_trainer(folder, team=team, callbacks=[Meddler()])
    trainer.train()
    return "finished"


def fill_the_disk(trainer):
    raise OSError("No space left on device")


def die(trainer):
    os._exit(1)


def evaluate_alone(trainer):
    trainer.evaluate(make_rows("bert", 4))


def test_an_error_in_a_callback_at_the_last_step(tmp_path):
    own, heard = on_ranks(2, train_with_a_callback, tmp_path, 0, fill_the_disk)
    assert (type(own), type(heard), heard.rank) == (OSError, TeammateFailed, 0)


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_dies_makes_the_others_raise(tmp_path, culprit):
    ranks = on_ranks(3, train_with_a_callback, tmp_path, culprit, die)
    assert ranks.pop(culprit) is None
    assert [type(error) for error in ranks] == [TeammateFailed] * 2


def test_ranks_that_make_different_calls_are_told_so(tmp_path):
    for error in on_ranks(2, train_with_a_callback, tmp_path, 0, evaluate_alone):
        assert "out of step: rank 0 is at a batch; rank 1 is at a broadcast" in str(error)


def die_in_a_transfer(team):
    if team.rank == 1:
        team.exchange("sums", None)
        os._exit(1)
    team.add_up("sums", [torch.ones(100_000)], None)


def test_a_death_during_a_transfer_reaches_ranks_that_are_not_its_neighbours():
    assert [type(each) for each in on_ranks(4, die_in_a_transfer)].count(TeammateFailed) == 3


def transfer(team):
    collectives.BUCKET_BYTES = 64
    whole = torch.arange(120.0).view(10, 12) * (team.rank + 1)
    tensors = [whole[0, :5], whole[1].bfloat16(), whole[2, 0], whole[3], whole[4:7], whole[7:].T, whole[:0]]
    tensors = [each.clone() for each in tensors]
    sums, copies = [each.clone() for each in tensors], [each.clone() for each in tensors] + [whole[0] > 5]
    notes = team.add_up("sums", sums, "x" * 3000 * team.rank)
    team.copy_from_first("copies", copies)
    return tensors, sums, copies, notes


def test_tensors_and_messages_of_any_size_and_layout_arrive():
    (first, *_), (_, sums, copies, notes) = on_ranks(2, transfer)
    torch.testing.assert_close(sums, [each * 3 for each in first])
    torch.testing.assert_close(copies, [*first, torch.arange(12) > 5])
    assert notes == ["", "x" * 3000]
