import os
from concurrent.futures import Future

import pytest
import torch

from logitsmith.server.runtime.cores import Cores


@pytest.mark.parametrize(("cores", "during"), [(2, 1), (8, 2)])
def test_the_model_leaves_a_core_to_slow_work_only_if_none_is_spare(monkeypatch, cores, during):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    threads, preparation = torch.get_num_threads(), Future()
    torch.set_num_threads(2)
    try:
        sharing = Cores()
        sharing.watch(preparation)
        sharing.share()
        assert torch.get_num_threads() == during
        preparation.set_result(None)
        sharing.share()
        assert torch.get_num_threads() == 2
        for seconds, expected in ((60, during), (-1, 2)):
            monkeypatch.setattr("logitsmith.server.runtime.cores.LINGER_SECONDS", seconds)
            sharing.note_slow_work()
            sharing.share()
            assert torch.get_num_threads() == expected
    finally:
        torch.set_num_threads(threads)
