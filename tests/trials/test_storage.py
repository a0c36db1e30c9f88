import signal

import pytest

from tests.end_to_end.cluster import S3_ENVIRONMENT, bucket
from trials.storage import Storage, temporary_path
from trials.worker.process import outcome_of_exit


def publish(storage, text):
    folder = storage.root / "trials" / "001" / "model"
    temporary_path(folder).mkdir(parents=True)
    (temporary_path(folder) / text).write_text(text)
    storage.publish(temporary_path(folder), folder)
    return folder


def test_a_kill_in_the_middle_of_a_swap_leaves_the_old_folder(tmp_path):
    storage = Storage(tmp_path)
    folder = publish(storage, "old")
    folder.rename(folder.with_name("model.old"))
    assert storage.receive(folder) and (folder / "old").exists()
    assert [each.name for each in publish(storage, "new").parent.rglob("*")] == ["model", "new"]


def test_a_bucket_carries_the_latest_folder_to_another_node(tmp_path, monkeypatch):
    for name, value in S3_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with bucket() as (uri, stored):
        here, there = (Storage(tmp_path / node, uri, "x/1") for node in ("here", "there"))
        copy = there.root / "trials" / "001" / "model"
        assert not there.receive(copy)
        for text in ("old", "new"):
            folder = publish(here, text)
            assert there.receive(copy) and [each.name for each in copy.iterdir()] == [text]
        here.discard(folder)
        assert stored() == []


@pytest.mark.parametrize(
    ("exit_code", "kernel_has_killed", "fault"),
    [
        (-signal.SIGKILL, True, "memory"),
        (-signal.SIGKILL, False, "crash"),
        (-signal.SIGSEGV, True, "crash"),
        (1, True, None),
    ],
)
def test_only_the_kernels_own_kill_counts_as_memory(exit_code, kernel_has_killed, fault):
    assert outcome_of_exit(exit_code, kernel_has_killed).fault == fault
