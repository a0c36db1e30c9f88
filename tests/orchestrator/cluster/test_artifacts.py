"""Keeps and removes the files that a script has written, as it does its trial's model."""

from types import SimpleNamespace

import pytest

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.ledger.state import Trial
from orchestrator.ledger.sweep_dir import SweepFolder
from trials.spec import OUTPUT


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_scripts_output_is_downloaded_and_removed_with_the_model(tmp_path, scheme):
    folder = SweepFolder.create(tmp_path / "sweeps", "x")
    (tmp_path / "shared" / folder.id / "trials" / "001").mkdir(parents=True)
    store = ArtifactStore(folder, f"{scheme}{tmp_path}/shared", 1, pytest.fail)
    first, second = (Trial(each, {}, outcome="completed") for each in ("001", "002"))
    ranking = [first, second]
    state = SimpleNamespace(trials={"001": first, "002": second}, ranking=lambda: ranking, finalists=list)
    written, local = store.trial("001") / OUTPUT, folder.trial("001") / OUTPUT
    draft = tmp_path / "draft"
    draft.mkdir()
    private = f"/tmp/sweep-{'a' * 16}/sweep-{'0' * 16}/mirror"
    (draft / "adapter_config.json").write_text(f'{{"base": "{private}/models/base"}}')
    (draft / "README.md").write_bytes("\u00e9".encode("latin-1"))
    written.parent.mkdir(parents=True, exist_ok=True)
    store.storage.publish(draft, written)
    store.clean_up(first, state)
    store.download(state)
    store.restore_paths(state)
    assert (local / "adapter_config.json").read_text() == '{"base": "/models/base"}'
    ranking.reverse()
    store.clean_up(second, state)
    assert not store.storage.receive(written) and not local.exists()
