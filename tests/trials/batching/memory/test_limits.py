import pytest
import torch

from trials.batching.memory.cpu_tracker import LiveTensors
from trials.batching.memory.host_ram import free_ram


def test_live_tensors_count_storage_once_and_until_it_dies():
    with LiveTensors() as counter:
        tensor = torch.zeros(1000)
        view = tensor[:10].add_(1)
        del tensor
        assert counter.live == 4000
        del view
        assert (counter.live, counter.peak) == (0, 4000)
        counter.limit = 3999
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(1000)


def test_free_ram_obeys_a_containers_limit(tmp_path):
    files = {"memory.max": "5000\n", "memory.current": "4000\n", "memory.stat": "anon 1\ninactive_file 300\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert free_ram(tmp_path) == 1300
    (tmp_path / "memory.max").write_text("max\n")
    assert free_ram(tmp_path) > 10**6
