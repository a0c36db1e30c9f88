import json
import math
import sys

import pytest

from benchmarks.replay.__main__ import main
from benchmarks.replay.measures import BASELINE, Baseline, Search
from benchmarks.replay.record import CURVES
from benchmarks.replay.sweep import EPOCH, evaluated
from benchmarks.replay.table import Point, Table
from orchestrator.config.schema.search_space import Choice, Range
from orchestrator.config.schema.sections import SchedulerConfig, SearchConfig
from tests.orchestrator.support import Play, configured
from trials.errors import InputError
from trials.records import Ended, Evaluated, Progress

HEADER = "learning_rate,epoch,train_loss,validation_score,test_score\n"
# The high rate is better, and each epoch adds a tenth.
ROWS = "".join(
    f"{rate},{epoch},1,{base + epoch / 10},{base + epoch / 100}\n"
    for rate, base in ((1e-5, 0), (1e-3, 0.5))
    for epoch in (1, 2, 3)
)


def table_of(folder, text):
    (folder / "t.csv").write_text(text)
    return Table(folder / "t.csv")


def test_the_space_is_each_columns_bounds_and_the_nearest_setting_serves(tmp_path):
    rows = ["1,1,a,7,1,0,0.1,0,x", "8,7.9,b,7,1,0,0.2,0,y"]
    table = table_of(
        tmp_path, "\n".join(["p,q,r,s,epoch,train_loss,validation_score,test_score,note", *rows])
    )
    assert list(table.space.values()) == [Range(1, 8, log=True), Range(1, 7.9), Choice(["a", "b"])]
    near = dict(zip(table.space, (3, 5, "b"), strict=True))
    assert table.curve(near)[0].validation_score == 0.2


def test_a_trial_sees_whole_epochs_its_rungs_and_its_end():
    curve = [Point(epoch, 0, 0, 0) for epoch in (0.2, 0.4, 0.6, 0.8, 1, 1.2, 2.1, 2.4)]
    assert [each.epoch for each in evaluated(curve, [])] == [1, 2.1, 2.4]
    assert [each.epoch for each in evaluated(curve, [0.5])] == [0.6, 1, 2.1, 2.4]


@pytest.mark.parametrize("at_once", [1, 4])
def test_the_figures_of_a_table_that_can_be_worked_by_hand(tmp_path, at_once):
    table = table_of(tmp_path, HEADER + ROWS)
    baseline = Baseline(table, at_once, seeds=5)
    figures = baseline.compare(Search(guess=1e-3).sweep)
    assert figures.goal == pytest.approx(0.8 - 0.01 * (0.8 - 0.55))
    assert 20 + 2 < baseline.epochs < 60
    # The first trial reaches the goal in its third epoch, and every worker has been busy until then.
    assert figures.speedup == figures.best_speedup == baseline.epochs / (3 * at_once)
    assert (figures.test_gap, figures.reached) == (0, 1)


@pytest.mark.parametrize("at_once", [1, 4])
def test_every_epoch_is_paid_for_and_a_trial_that_diverges_cannot_win(tmp_path, at_once):
    table = table_of(tmp_path, HEADER + ROWS.replace("0.001,3,1,0.8", "0.001,3,1,nan"))
    search = Search(SearchConfig(method="random", max_trials=10), SchedulerConfig(type="none"))
    sweep = search.sweep(table, 0, at_once).run()
    assert (sweep.spent, sweep.winner().validation_score, sweep.epochs_to(0.5)) == (30, 0.3, math.inf)


def test_the_speedup_is_of_the_true_median(tmp_path):
    baseline = Baseline(table_of(tmp_path, HEADER + ROWS), 1, seeds=2)

    def right_and_wrong(table, seed, at_once):
        search = SearchConfig(max_trials=1)
        return Search(search, guess=(1e-3, 1e-5)[seed]).sweep(table, seed, at_once)

    figures = baseline.compare(right_and_wrong)
    assert (figures.reached, figures.speedup) == (0.5, 0)


def test_rows_that_end_at_a_divergence_do_not_give_it_away(tmp_path):
    def spent(last_rows):
        rows = "0.0001,0.5,1,0.3,0\n0.0001,1,1,0.4,0\n0.001,0.5,1,0.5,0\n0.001,1,1,0.6,0\n0.001,8,1,0.7,0\n"
        return Search().sweep(table_of(tmp_path, HEADER + rows + last_rows), 0, 1).run().spent

    assert spent("0.0001,2,nan,nan,nan\n") == spent("0.0001,2,nan,nan,nan\n0.0001,8,nan,nan,nan\n")


@pytest.mark.parametrize("search", [Search(), BASELINE], ids=["default", "baseline"])
def test_a_replay_decides_as_the_controller_does(tmp_path, search):
    table = Table(CURVES / "banking77.csv")
    replayed = search.sweep(table, 3, 1).run()
    keys = dict(zip(["training.learning_rate", "batch_size"], table.space, strict=True))
    space = {
        key: {"min": table.space[own].min, "max": table.space[own].max, "log": True}
        for key, own in keys.items()
    }

    def records_of(trial):
        curve = table.curve({keys[key]: value for key, value in trial.params.items()})
        best = 0
        for point in evaluated(curve, replayed.scheduler.evaluation_epochs()):
            examples, done, best = (
                int(point.epoch * EPOCH),
                point.epoch / 5,
                max(best, point.validation_score),
            )
            yield Progress(examples, 0, done, 1, 0, "exact", {"train_loss": point.train_loss})
            yield Evaluated(point.validation_score, examples, done == 1, best, EPOCH)
        yield Ended("completed")

    loaded = configured(tmp_path, space, search={"seed": 3, "method": search.search.method or "gp"})
    real = Play(loaded).run(records_of).state

    def results(state):
        return [([*each.params.values()], each.examples_seen, each.score) for each in state.trials.values()]

    assert results(real) == results(replayed.state)


def test_the_command_prints_one_object_and_the_default_beats_the_baseline(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["replay", str(CURVES / "wnut17.csv"), "--json", "--seeds", "9"])
    assert main() == 0
    result = json.loads(capsys.readouterr().out)
    assert result["speedup"] > max(3, result["baseline_speedup"])
    assert [each["at_once"] for each in result["runs"]] == [1, 4]
    assert result["test_gap"] == sum(each["test_gap"] for each in result["runs"]) / 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Save it as CSV"),
        (HEADER.replace(",", ";") + ROWS, "t.csv:1: it has no epoch"),
        (f",{HEADER}0,0.1,1,1,0,0\n1,0.1,2,1,0,0\n", "t.csv:1: a column before epoch has no name"),
        (HEADER, "no row has a validation_score"),
        (HEADER + ROWS + "0.1,1,1,high,0\n", "t.csv:8: validation_score is 'high'"),
        (HEADER + ROWS + "0.1,,1,0,0\n", "t.csv:8: epoch is ''"),
        (HEADER + ROWS + ",1,1,0,0\n", "t.csv:8: learning_rate is '', among numbers"),
        (HEADER + ROWS + "0.001,3,1,0,0\n", "t.csv:8: an earlier row has this setting and epoch"),
        (HEADER + "0.1,1,1,0,0\n", "t.csv:1: no column before epoch has two values"),
        (HEADER + "0.1,1,1,0,0\n0.1,2,1,nan,0\n0.2,1,1,nan,0\n", "every setting diverges"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        table_of(tmp_path, text)
