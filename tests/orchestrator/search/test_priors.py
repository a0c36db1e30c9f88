import math
import random
import statistics

import pytest
import transformers

from orchestrator.config.schema.search_space import Choice, Range, fits_in
from orchestrator.preflight.usual_rate import rate_for
from orchestrator.search.earlier_sweeps import earlier_scores
from orchestrator.search.samplers.gp import GpSampler
from orchestrator.search.samplers.observations import Evidence, Observation
from tests.orchestrator.support import Play, collapse, configured, training

RATE = "training.learning_rate"
RATES = {"min": 1e-6, "max": 1e-1, "log": True}


def peaked_at(rate):
    return lambda trial: training([-abs(math.log10(trial.params[RATE] / rate))])


def sweep(folder, space, records_of, data="monday", **config):
    config = {"scheduler": "none", "search": {"max_trials": 10}} | config
    return Play(configured(folder, space, **config), inputs={"data": data}).run(records_of)


def tried(play, key=RATE):
    return [trial.params[key] for trial in play.state.trials.values()]


def test_the_first_trial_is_the_guess(tmp_path):
    space = {
        RATE: RATES | {"guess": 2e-5},
        "kind": {"values": ["a", "b", "c"], "guess": "c"},
        "layers": {"values": [8, 2, 4], "guess": 2, "when": {"kind": "c"}},
    }
    first = Play(configured(tmp_path, space)).controller.next_attempt().trial
    assert first.params == {RATE: 2e-5, "kind": "c", "layers": 2}


@pytest.mark.parametrize("key", [RATE, "script.args.lr", "script.env.LEARNING_RATE"])
@pytest.mark.parametrize(("usual", "first"), [(5e-5, 5e-5), (None, 1e-3), (1e-9, 3.16e-6)])
def test_without_a_guess_the_first_rate_is_the_usual_one_but_inside_the_range(key, usual, first):
    sampler = GpSampler({key: Range(**RATES)}, 0)
    sampler.learn_from(Evidence(usual))
    assert sampler.sample([], 0, 0) == {key: first}


def test_a_script_that_sweeps_a_lora_rank_begins_at_a_higher_rate_and_rank():
    space = {"script.args.lr": Range(1e-4, 1e-1, log=True), "script.args.lora_r": Choice([2, 4, 8, 16, 32])}
    assert GpSampler(space, 0).sample([], 0, 0) == {"script.args.lr": 3e-3, "script.args.lora_r": 16}


def test_the_usual_rate_falls_with_the_models_size_and_rises_with_lora():
    def rate(width, depth, has_lora=False):
        return rate_for(transformers.BertConfig(hidden_size=width, num_hidden_layers=depth), has_lora)

    assert rate(128, 2) == pytest.approx(1e-3, rel=0.1)
    assert rate(768, 12) == pytest.approx(5e-5, rel=0.1)
    assert (rate(4096, 32), rate(4096, 32, has_lora=True)) == pytest.approx((1e-5, 1e-4))
    assert rate_for(transformers.T5Config(), False) < rate(128, 2)
    assert rate_for(transformers.PretrainedConfig(), False) is None


def test_a_model_with_no_one_width_has_no_usual_rate():
    parts = transformers.PretrainedConfig(text_encoder={}, decoder={})
    uneven = transformers.BertConfig(num_hidden_layers=2, per_layer_config={0: {"hidden_size": 64}})
    assert (rate_for(parts, False), rate_for(uneven, False)) == (None, None)


@pytest.mark.parametrize("guess", [1e-6, 1e-2])
def test_a_guess_that_is_a_hundred_times_off_is_overcome(tmp_path, guess):
    def best(seed):
        search = {"max_trials": 10, "seed": seed, "earlier_sweeps": 0}
        play = sweep(tmp_path, {RATE: RATES | {"guess": guess}}, peaked_at(1e-4), search=search)
        return play.state.winner().score

    assert statistics.median(map(best, range(3))) > -math.log10(1.5)


def test_a_first_setting_is_filled_in_and_is_not_nearly_repeated(tmp_path):
    search = {"start_with": [{RATE: 1.05e-3}, {"kind": "b", "x": 0.25}]}
    space = {RATE: RATES, "kind": ["a", "b"], "x": {"min": 0.0, "max": 1.0, "when": {"kind": "b"}}}
    loaded = configured(tmp_path, space, search=search)
    controller = Play(loaded).controller
    first, second, third = (controller.next_attempt().trial.params for _ in range(3))
    assert all(fits_in(loaded.config.parameters, each) for each in (first, second, third))
    assert (first[RATE], second["kind"], second["x"]) == (1.05e-3, "b", 0.25)
    assert third["kind"] != first["kind"] or not 0.7e-3 < third[RATE] < 1.5e-3


@pytest.mark.parametrize("method", ["grid", "random", "optuna.samplers:QMCSampler"])
def test_a_partial_first_setting_is_tried_once_under_any_method_and_across_a_resume(tmp_path, method):
    search = {"method": method, "max_trials": 6, "start_with": [{"a": 3}]}
    loaded = configured(tmp_path, {"a": [1, 2, 3], "b": [1, 2]}, search=search, scheduler="none")
    whole = Play(loaded).run(lambda _: training([0.5])).results()
    resumed = Play(loaded).run(lambda _: training([0.5]), max_records=6).resumed()
    assert (whole[0][0]["a"], len({repr(params) for params, *_ in whole})) == (3, 6)
    assert resumed.run(lambda _: training([0.5])).results() == whole


def test_a_sweep_of_new_data_begins_where_the_last_one_did_best(tmp_path):
    sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5))
    assert tried(sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5), "tuesday"))[0] == pytest.approx(
        1e-5, rel=0.5
    )


def test_a_loss_teaches_as_a_score_does(tmp_path):
    def loss(trial):
        return training([abs(math.log10(trial.params[RATE] / 1e-5))])

    sweep(tmp_path, {RATE: RATES}, loss, metric="loss")
    later = sweep(tmp_path, {RATE: RATES}, loss, "tuesday", metric="loss")
    assert tried(later)[0] == pytest.approx(1e-5, rel=0.5)


def test_an_earlier_sweep_teaches_after_a_key_is_added_and_a_range_is_moved(tmp_path):
    sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5), training={"batch_size": 16})
    play = sweep(tmp_path, {RATE: RATES | {"max": 1e-3}, "training.batch_size": [16, 32]}, peaked_at(1e-5))
    (scores,) = play.state.evidence["earlier"].values()
    assert {params["training.batch_size"] for params, _ in scores} == {16}
    assert tried(play)[0] == pytest.approx(1e-5, rel=0.5)


WHOLLY_OUTSIDE = [[0.0], [10.0], [1e200], [math.inf], [10.0, 100.0], [0.0, 100.0]]
PARTLY_OUTSIDE = [[1.0, 1e9], [1.0, 1e200], [1.0, math.inf]]


@pytest.mark.parametrize("clips", [*WHOLLY_OUTSIDE, *PARTLY_OUTSIDE])
@pytest.mark.parametrize("log", [False, True])
def test_an_earlier_sweep_teaches_the_rate_although_another_key_lay_outside_its_range(clips, log):
    sampler = GpSampler({RATE: Range(1e-6, 1e-1, log=True), "clip": Range(0.5, 2.0, log=log)}, seed=0)
    scores = [
        ({RATE: 10.0**-power, "clip": clip}, -abs(power - 5)) for power in range(1, 7) for clip in clips
    ]
    sampler.learn_from(Evidence(earlier={"monday": scores}))
    assert sampler.sample([], 0, 0)[RATE] == pytest.approx(1e-5, rel=0.5)


def test_a_misleading_earlier_sweep_is_overcome(tmp_path):
    sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5))
    assert sweep(tmp_path, {RATE: RATES}, peaked_at(1e-2), "tuesday").state.winner().score > -math.log10(1.5)


def test_the_same_sweep_again_is_the_same_sweep_whatever_ran_between(tmp_path):
    days = ["monday", "monday", "tuesday", "monday", "tuesday"]
    rates = [tried(sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5), day)) for day in days]
    assert rates[0] == rates[1] == rates[3] != rates[2] == rates[4]


def test_a_retraining_learns_when_only_the_data_that_a_script_fetches_has_changed(tmp_path):
    loaded = configured(tmp_path, {RATE: RATES}, search={"max_trials": 3})
    first = Play(loaded, evidence={"scripts_data": "monday"}).run(peaked_at(1e-5))
    assert earlier_scores(loaded, {}, "monday") == {}
    assert list(earlier_scores(loaded, {}, "tuesday")) == [first.folder.id]


def test_a_resume_knows_what_its_start_knew_although_the_earlier_sweep_is_gone(tmp_path):
    earlier = sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5))
    whole = sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5), "tuesday")
    play = Play(whole.loaded, inputs={"data": "tuesday"}).run(peaked_at(1e-5), max_records=6)
    for each in (earlier, whole):
        each.folder.ledger.unlink()
    assert play.resumed().run(peaked_at(1e-5)).results() == whole.results()


@pytest.mark.parametrize(
    "change",
    [{"metric": "loss"}, {"model": {"name": "other"}}, {"search": {"earlier_sweeps": 0}}, {"name": "other"}],
)
def test_a_sweep_of_something_else_teaches_nothing(tmp_path, change):
    sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5))
    assert len(earlier_scores(configured(tmp_path, {RATE: RATES}), {})) == 1
    assert earlier_scores(configured(tmp_path, {RATE: RATES}, **change), {}) == {}


def test_damaged_and_fruitless_sweeps_are_passed_over(tmp_path):
    good = sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5))
    sweep(tmp_path, {RATE: RATES}, lambda _: collapse(), "tuesday")
    with sweep(tmp_path, {RATE: RATES}, peaked_at(1e-5), "wednesday").folder.ledger.open("a") as file:
        file.write("{broken\n")
    assert list(earlier_scores(good.loaded, {})) == [good.folder.id]


@pytest.mark.parametrize("seed", range(25))
def test_any_space_with_any_scores_gives_values_inside_it(seed):
    rng = random.Random(seed)
    kinds = [
        Range(1e-8, 10, log=True),
        Range(1, 1000, log=True, integer=True),
        Range(-3, 4, integer=True, guess=-3),
        Range(0.9, 0.9001),
        Range(0.1, 1, step=0.25),
        Choice([7]),
        Choice([None, 0.1, "a", [1]], guess=(None,)),
        Choice([True, False]),
        Choice([64, 8, 0.5]),
    ]
    names = rng.sample([RATE, "training.batch_size", "a", "b", "c"], rng.randint(1, 4))
    space = {name: rng.choice(kinds) for name in names}
    space |= {"kind": Choice(["p", "q"]), "inner": Range(0, 1, when={"kind": ["q"]})}
    sampler, trials = GpSampler(space, seed), []
    for number in range(12):
        params = sampler.sample(trials, number, 0)
        assert fits_in(space, params)
        outcome = rng.choice([None, "completed", "completed", "diverged"])
        trials.append(Observation(params, outcome, rng.choice([0, 0, -1e300, rng.random()])))
        if number == 5:
            sampler.learn_from(Evidence(1e-4, {"earlier": [(each.params, each.score) for each in trials]}))
