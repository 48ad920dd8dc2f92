import pytest

from tests.hosts import parts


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
