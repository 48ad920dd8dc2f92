"""The child processes that hold grammars: how they start, recover and end, in every kind of host."""

import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from logitsmith.processors.grammar import compiler, pool, process
from logitsmith.processors.grammar.child import resources
from logitsmith.processors.grammar.child.channel import Channel
from tests.processors.children import PATIENCE, is_running, until
from tests.processors.toy import Toy

# It has no `__main__` guard, and kills itself in the end, so that it cannot tidy up.
HOST = """
import multiprocessing, os, signal
from logitsmith.processors.grammar import process
from tests.processors.toy import Toy

def in_a_daemon():
    toy.sampler.commit(["a"], b"2")
    assert toy.allows_only("3")
    toy.start(b"x", structured_outputs={"regex": "xy"})
    assert toy.allows_only("y")

toy = Toy()
toy.start(b"1", structured_outputs={"regex": "123"})
assert toy.allows_only("2")
daemon = multiprocessing.get_context("fork").Process(target=in_a_daemon, daemon=True)
daemon.start()
daemon.join()
toy.start(b"12", structured_outputs={"regex": "123"})
assert daemon.exitcode == 0 and toy.allows_only("3")
print(*(each._pid for each in process._processes if each._pid), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_host_may_fork_a_daemon_and_its_children_end_with_it(tmp_path):
    (tmp_path / "host.py").write_text(HOST)
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, str(root)])}
    host = subprocess.run([sys.executable, tmp_path / "host.py"], env=environment, capture_output=True, text=True)
    pids = host.stdout.split()
    assert len(pids) >= 4, host.stderr
    until(lambda: not any(map(is_running, pids)))


def test_ctrl_c_reaches_no_child():
    """A terminal sends it to the process group in the foreground."""
    vocabulary = Toy().sampler.vocabulary
    vocabulary.preload()
    spare = pool.pool_of(vocabulary).take_spare()
    assert os.getpgid(spare._pid) != os.getpgrp()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_preloading_starts_children_that_load_neither_torch_nor_numpy():
    vocabulary = Toy().sampler.vocabulary
    vocabulary.preload()
    spare = pool.pool_of(vocabulary).take_spare()
    libraries = Path(f"/proc/{spare._pid}/maps").read_text()
    assert "llguidance" in libraries and "torch" not in libraries and "numpy" not in libraries


@pytest.mark.parametrize("small_seconds", [PATIENCE, 0], ids=["small", "large"])
@pytest.mark.parametrize("can_fork", [True, False], ids=["forking", "spawning"])
def test_sequences_and_new_grammars_go_on_after_every_child_is_killed(monkeypatch, can_fork, small_seconds):
    monkeypatch.setattr(process, "CAN_FORK", can_fork)
    monkeypatch.setattr(compiler, "SMALL_SECONDS", small_seconds)
    earlier, toy = set(process._processes) - ({pool._interpreter} if can_fork else set()), Toy()
    toy.start(b"1", structured_outputs={"regex": "123"})
    assert toy.allows_only("2")
    pids = [each._pid for each in set(process._processes) - earlier if each._pid]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, pids)))
    toy.sampler.commit(["a"], b"2")
    assert toy.allows_only("3")
    toy.start(b"x", structured_outputs={"regex": "xy"})
    assert toy.allows_only("y")


def test_an_interrupted_step_leaves_no_reply_to_be_taken_for_the_next(monkeypatch):
    toy, receive = Toy(), Channel.receive
    toy.start(b"1", structured_outputs={"regex": "123"})

    def interrupted(channel):
        monkeypatch.setattr(Channel, "receive", receive)
        raise KeyboardInterrupt

    monkeypatch.setattr(Channel, "receive", interrupted)
    with pytest.raises(KeyboardInterrupt):
        toy.step()
    toy.sampler.commit(["a"], b"2")
    assert toy.allows_only("3")


def test_the_stack_that_is_asked_for_on_windows_is_one_that_it_grants(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setitem(sys.modules, "psutil", ModuleType("psutil"))
        on_windows = runpy.run_path(resources.__file__)
    assert 128 * 2**20 < on_windows["STACK_BYTES"] < 256 * 2**20
