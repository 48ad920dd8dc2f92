"""Installing logitsmith changes nothing in a host, and a host that is missing is named."""

import importlib.metadata
import importlib.util
import sys

import pytest

from logitsmith.hosts import llama_cpp, mlx


@pytest.mark.parametrize(
    ("package", "name", "host", "command"),
    [
        (llama_cpp, "Llama", "llama_cpp", "pip install llama-cpp-python"),
        (mlx, "generate", "mlx_lm", "pip install mlx-lm"),
        (mlx, "LogitsAdapter", "mlx_lm", "pip install mlx-lm"),
    ],
)
def test_a_missing_host_gives_its_install_command(package, name, host, command, monkeypatch):
    monkeypatch.setitem(sys.modules, host, None)
    with pytest.raises(ModuleNotFoundError, match=command):
        getattr(package, name)


@pytest.fixture
def register_in_sglang(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)  # so that any import of it raises
    (entry,) = importlib.metadata.distribution("logitsmith").entry_points.select(group="sglang.srt.plugins")
    return entry.load()


@pytest.mark.parametrize("value", ["", "0"])
def test_the_sglang_plug_in_does_nothing_until_it_is_asked(register_in_sglang, value, monkeypatch):
    monkeypatch.setenv("LOGITSMITH_SGLANG", value)
    register_in_sglang()
    assert "logitsmith.hosts.sglang.hooks" not in sys.modules


def test_an_sglang_that_lacks_a_hook_cannot_start(register_in_sglang, monkeypatch):
    monkeypatch.setenv("LOGITSMITH_SGLANG", "1")
    with pytest.raises(SystemExit, match=r"needs 1\.0 or later"):
        register_in_sglang()
