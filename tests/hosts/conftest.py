import contextlib

import pytest

from logitsmith import LLM
from tests.hosts import parts
from tests.hosts.fake_vllm.install import running


@pytest.fixture(scope="session")
def tiny():
    return parts.tiny_model()


@pytest.fixture(scope="session")
def letters():
    return parts.byte_tokenizer()


@pytest.fixture
def prompts(letters):
    return [letters.encode(text) for text in ("a", "a longer prompt", "one<eos>turn")]


@pytest.fixture
def inputs(letters, prompts):
    return letters.pad({"input_ids": prompts}, return_tensors="pt")


@pytest.fixture(scope="session")
def folder(tmp_path_factory, tiny):
    """The tiny model, with the tokenizer that has a second special token."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_pretrained(folder)
    parts.tokenizer_with_end().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llm(folder):
    return LLM(folder, processors=parts.PROCESSORS)


@pytest.fixture
def start_vllm():
    """Starts a stand-in vLLM, which can be imported until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(running(*arguments, **options))
