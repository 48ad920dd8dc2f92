import functools

import pytest

from tests.chat.formats import FAMILIES


@pytest.fixture(scope="session")
def chats():
    """The `Chat` of a family, by its name."""
    return functools.cache(lambda name: FAMILIES[name].chat())
