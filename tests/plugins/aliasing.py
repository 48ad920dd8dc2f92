"""Keeps the alias, and what was imported under it, inside one test."""

import contextlib
import sys

import pytest

from logitsmith.batch import alias_vllm
from tests.manual import ROOT

SPECIMENS = ROOT / "tests" / "plugins" / "for_vllm.py"


def _is_bound_to_vllm(name):
    return name.partition(".")[0] == "vllm" or name.startswith("<")  # the second kind are files loaded by path


@contextlib.contextmanager
def without_vllm():
    """As if no vLLM were installed, whether or not one is."""
    earlier = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_bound_to_vllm(name)}
    sys.modules["vllm"] = None
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("LOGITSMITH_ALIAS_V1", raising=False)
            yield
    finally:
        for name in list(filter(_is_bound_to_vllm, sys.modules)):
            del sys.modules[name]
        sys.modules.update(earlier)


@contextlib.contextmanager
def aliased():
    with without_vllm():
        alias_vllm()
        yield
