import pytest

from logitsmith import LLM
from tests.engine.tiny import Script, save_model
from tests.leaks import assert_idle


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_model(folder)
    return folder


@pytest.fixture
def make_llm(folder):
    """Makes engines for the tiny model, and checks that the test left nothing in them."""
    made = []

    def make(processors=(), **options):
        made.append(LLM(folder, processors=[Script, *processors], **options))
        return made[-1]

    yield make
    for llm in made:
        assert_idle(llm._engine)
        assert not llm._inboxes


@pytest.fixture
def llm(make_llm):
    return make_llm()
