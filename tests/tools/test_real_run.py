"""Running a program under real torch, inside the tests' own process."""

import torch

from real_run import run_folder

DISTRIBUTED = """\
import pathlib, weakref
import torch, torch.distributed as dist

def note_when_freed(held, name, log=pathlib.Path("freed").resolve()):
    weakref.finalize(held, lambda: log.write_text(log.read_text() + name + " "))

def main():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    note_when_freed(dist.group.WORLD, "group"), note_when_freed(model.reducer, "reducer")
    dist.destroy_process_group()

main()
"""


def test_a_process_group_outlives_the_reducer_that_would_deadlock_in_freeing_it(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "main.py").write_text(DISTRIBUTED)
    for _ in range(2):  # a process's first group is never freed
        (tmp_path / "freed").write_text("")
        assert run_folder(tmp_path).error == ""
    assert (tmp_path / "freed").read_text().split() == ["reducer", "group"]
    assert not torch.distributed.is_initialized()
