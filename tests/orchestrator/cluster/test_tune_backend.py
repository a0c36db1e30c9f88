import itertools
from types import SimpleNamespace

from ray.tune.search import Searcher

from orchestrator.cluster import tune_backend
from orchestrator.cluster.placement.base import Placement
from tests.orchestrator.support import Play, collapse, configured


def test_a_long_run_of_certain_collapses_lets_tune_have_its_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(tune_backend, "time", SimpleNamespace(monotonic=itertools.count(step=0.6).__next__))
    play = Play(configured(tmp_path, {"x": [1, 2, 3, 4, 5]}))
    session = SimpleNamespace(slots=lambda: 1, assign=lambda attempt: collapse())
    shared = tune_backend._SharedState(
        play.controller, session, Placement(session), play.controller.should_save
    )
    source = tune_backend._TuneSearcher(shared, should_stop=bool)
    turns = [(source.suggest("id"), len(play.state.trials)) for _ in range(3)]
    assert turns == [(None, 2), (None, 4), (Searcher.FINISHED, 5)]
