import importlib.metadata
import importlib.util
from types import SimpleNamespace

import pytest

from logitsmith.hosts import vllm
from logitsmith.hosts.vllm.config import VllmSettings, read_settings
from logitsmith.hosts.vllm.v1_plug_ins import load_plug_in


def test_installing_registers_nothing_with_vllm():
    entry_points = importlib.metadata.distribution("logitsmith").entry_points
    assert not [entry for entry in entry_points if entry.group.startswith("vllm")]


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
@pytest.mark.parametrize("name", vllm.__all__)
def test_a_missing_vllm_is_named(name):
    with pytest.raises(ImportError, match="pip install vllm"):
        getattr(vllm, name)


def test_additional_config_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("LOGITSMITH_PROCESSORS", "a:B, c:D")
    monkeypatch.setenv("LOGITSMITH_ALIAS_V1", "1")
    assert read_settings(None).processors == ("a:B", "c:D")
    settings = read_settings(SimpleNamespace(additional_config={"logitsmith": {"processors": ["e:F"]}, "other": 1}))
    assert (settings.processors, settings.alias_v1) == (("e:F",), True)


@pytest.mark.parametrize("given", [{"procesors": []}, {"backend": "cuda"}, "a:B"])
def test_a_bad_setting_is_refused(given):
    with pytest.raises(ValueError, match="logitsmith"):
        read_settings(SimpleNamespace(additional_config={"logitsmith": given}))


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("LOGITSMITH_VALKEY_TTL", "1h")
    with pytest.raises(ValueError, match=r"LOGITSMITH_VALKEY_TTL.*'1h'"):
        read_settings(None)


def test_a_misspelt_variable_is_noticed(monkeypatch):
    for name in ("PROCESSOR", "VALKEY_URI", "VALKEY_URL", "API_KEY", "WATERMARK_KEY"):
        monkeypatch.setenv(f"LOGITSMITH_{name}", "x")
    meant = {"LOGITSMITH_PROCESSOR": "LOGITSMITH_PROCESSORS", "LOGITSMITH_VALKEY_URI": "LOGITSMITH_VALKEY_URL"}
    assert VllmSettings.misspelt_variables() == meant


def test_a_processors_file_that_exits_is_an_error(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(ValueError, match=r"cannot load the processor .*SystemExit"):
        load_plug_in(f"{tmp_path}/script.py:Mine")


def test_a_comma_inside_settings_does_not_split_the_list(monkeypatch):
    monkeypatch.setenv("LOGITSMITH_PROCESSORS", "a:B,c.py:D?ids=[1,2], e:F")
    assert read_settings(None).processors == ("a:B", "c.py:D?ids=[1,2]", "e:F")


def test_only_the_prefix_may_be_empty(monkeypatch):
    for name in ("VALKEY_PREFIX", "VALKEY_URL", "VALKEY_TTL"):
        monkeypatch.setenv(f"LOGITSMITH_{name}", "")
    settings = read_settings(None)
    assert (settings.valkey_prefix, settings.open_telemetry()) == ("", None)
