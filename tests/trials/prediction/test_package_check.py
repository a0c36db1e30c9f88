import tempfile

from trials.prediction.package_check import PackageChecker


def test_a_piece_that_comes_after_the_removal_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    checker = PackageChecker()
    for piece in (b"a", b"b"):
        checker.append("artifacts/weights", piece)
    assert [path.read_bytes() for path in tmp_path.rglob("weights")] == [b"ab"]
    checker.remove_files()
    checker.append("MLmodel", b"late")
    assert not list(tmp_path.iterdir())
