"""The step benchmark runs, and its limit fits what it says."""

from benchmarks import step
from tests.trials.tasks.support import save_model


def test_the_quarter_limit_settles_at_a_quarter(tmp_path, monkeypatch):
    (tmp_path / "banking77").mkdir()
    rows = "".join(f"{'w1 w2 ' * 10},{at % 2}\n" for at in range(16))
    (tmp_path / "banking77" / "train.csv").write_text(f"text,category\n{rows}")
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    bench = step.Bench(
        step.Case("banking77", 32, 16), "cpu", str(save_model("bert", tmp_path / "m")), str(tmp_path)
    )
    trainer = bench.contender("quarter limit", steps=2)
    trainer.train()
    assert trainer.settled_batch_size == 4
