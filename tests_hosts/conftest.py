"""Each host has a folder here, and an environment of its own: see hosts.mk."""

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model."""
    from tests.hosts import parts

    folder = tmp_path_factory.mktemp("tiny")
    parts.tiny_model().save_pretrained(folder)
    parts.tokenizer_with_end().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    from tests.valkey_server import ValkeyServer

    with ValkeyServer(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture(scope="session")
def llm(tiny):
    """The embedded engine, which every host must agree with."""
    from logitsmith import LLM
    from tests.hosts import parts

    return LLM(tiny, processors=parts.PROCESSORS)
