from pathlib import Path

import pytest

from orchestrator.cluster.artifacts import ArtifactStore
from orchestrator.cluster.file_staging import FileStager
from orchestrator.ledger.sweep_dir import SweepFolder


@pytest.mark.parametrize(
    ("only_python", "copied"), [(True, {"lib/a.py"}), (False, {"lib/a.py", "rows.csv"})], ids=["code", "all"]
)
def test_the_copy_of_the_code_leaves_out_outputs_environments_and_hidden_files(tmp_path, only_python, copied):
    for name in ("lib/a.py", "rows.csv", ".secret.py", "env/pyvenv.cfg", "env/b.py", "sweeps/c.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    store = ArtifactStore(SweepFolder.create(tmp_path / "sweeps", "x"), None, 1, pytest.fail)
    store.open()
    stager = FileStager(store, node_ids=[], has_unseen_nodes=True)
    copy = Path(stager.code_folder(tmp_path, [tmp_path / "sweeps"], only_python))
    assert copy.is_relative_to(store.inputs)
    assert {each.relative_to(copy).as_posix() for each in copy.rglob("*") if each.is_file()} == copied
