import random

import pytest

from orchestrator.config.schema.search_space import fits_in
from orchestrator.ledger.event_log import read_events
from orchestrator.ledger.events import TrialCreated, TrialMutated
from tests.orchestrator.support import EPOCH, Play, configured
from trials.errors import InputError
from trials.records import Ended, Evaluated, Started

ROUNDS = 6
SPACE = {
    "training.learning_rate": {"min": 1e-5, "max": 1e-1, "log": True},
    "training.weight_decay": [0, 0.01, 0.1],
    "training.max_grad_norm": {"min": 0.5, "max": 2, "step": 0.5},
    "width": [8, 16],
}


def one_round(trial):
    """A higher rate is always better, and every round helps."""
    done = trial.rounds + 1
    score = done + trial.params["training.learning_rate"]
    ending = "completed" if done == ROUNDS else "interrupted"
    return [Started(10, 0, {}), Evaluated(score, done * EPOCH, done == ROUNDS, score, EPOCH), Ended(ending)]


def loaded(folder, seed=0):
    return configured(
        folder, SPACE, scheduler="pbt", search={"method": "random", "max_trials": 5, "seed": seed}
    )


def events(play, kind):
    return [event for event, _ in read_events(play.folder.ledger) if isinstance(event, kind)]


def test_the_population_moves_in_rounds_and_the_weak_follow_the_strong(tmp_path):
    play = Play(loaded(tmp_path)).run(one_round)
    assert [trial for trial, _ in play.launched[:-1]] == ["001", "002", "003", "004", "005"] * ROUNDS
    first = sorted(event.params["training.learning_rate"] for event in events(play, TrialCreated))
    last = sorted(trial.params["training.learning_rate"] for trial in play.state.trials.values())
    assert last[0] > first[2] and last[-1] >= first[-1]
    assert all(fits_in(play.loaded.config.parameters, each.params) for each in events(play, TrialMutated))


def test_a_linked_key_follows_each_mutation(tmp_path):
    link = {"training.weight_decay": {"from": "training.learning_rate", "times": 2}}
    linked = configured(tmp_path, SPACE | link, scheduler="pbt", search={"max_trials": 5})
    mutations = events(Play(linked).run(one_round), TrialMutated)
    rates = [each.params["training.learning_rate"] for each in mutations]
    decays = [linked.settings(each.params)["training.weight_decay"] for each in mutations]
    assert len(set(rates)) > 1 and decays == pytest.approx([2 * each for each in rates])
    assert [each.params["training.weight_decay"] for each in mutations] == decays


def test_a_follower_gets_the_donors_checkpoint_and_shape(tmp_path):
    def records_of(trial):
        folder = play.folder.trial(trial.id) / "checkpoint-a"
        if trial.rounds:
            assert (folder / "width").read_text() == str(trial.params["width"])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "width").write_text(str(trial.params["width"]))
        return one_round(trial)

    play = Play(loaded(tmp_path))
    play.run(records_of)
    before = [event.params["width"] for event in events(play, TrialCreated)]
    assert before != [trial.params["width"] for trial in play.state.trials.values()]


def test_the_trial_with_the_best_score_so_far_is_never_replaced(tmp_path):
    def records_of(trial):
        _, evaluated, ended = one_round(trial)
        if trial.id != "001":
            return [evaluated, ended]
        return [Evaluated(0 if trial.rounds else 99, evaluated.compare_at, evaluated.is_last, 99), ended]

    play = Play(loaded(tmp_path)).run(records_of)
    assert (play.state.winner().id, play.state.winner().is_mutated) == ("001", False)


@pytest.mark.parametrize("seed", range(5))
def test_kills_at_any_point_change_no_mutation(tmp_path, seed):
    rng, play = random.Random(seed), Play(loaded(tmp_path, seed))
    while play.run(one_round, max_records=rng.randint(1, 20)).state.status == "running":
        play = play.resumed()
    assert play.results() == Play(play.loaded).run(one_round).results()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": {"training.batch_size": [8, 16]}}, "scheduler.type: pbt has nothing to mutate"),
        ({"scheduler": {"type": "pbt", "grace_epochs": 0.5}}, "scheduler.grace_epochs: .* whole number"),
        ({"search": {"finalists": 2}}, "search.finalists: .* cannot be rerun"),
    ],
)
def test_a_search_that_it_cannot_work_with_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        Play(configured(tmp_path, **{"parameters": SPACE, "scheduler": "pbt"} | change))


def test_all_its_objections_are_listed_at_once_with_their_lines(tmp_path):
    loaded = configured(tmp_path, {"training.batch_size": [8, 16]}, scheduler="pbt", search={"finalists": 2})
    with pytest.raises(InputError, match=r"x.yaml:\d+: scheduler.type: .*\n.*x.yaml:\d+: search.finalists: "):
        Play(loaded)
