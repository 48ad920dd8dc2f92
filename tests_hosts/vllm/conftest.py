import logging

import pytest

from tests_hosts.vllm import releases

_ONLY = {
    "test_real_model.py": {"v1"},
    "test_ranks.py": {"v1"},
    "test_spyre.py": {"v1"},
    "test_tekken.py": {"v1"},
    "test_v2_sampler.py": {"v2", "latest"},
    "test_vllms_own_classes.py": {"v1"},
}


def pytest_addoption(parser):
    described = "; ".join(f"{name}: {text}" for name, text in releases.HOSTS.items())
    parser.addoption("--host", choices=list(releases.HOSTS), default="v1", help=described)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning")
    releases.select(config.getoption("host"))


def pytest_ignore_collect(collection_path, config):
    return config.getoption("host") not in _ONLY.get(collection_path.name, releases.HOSTS) or None


def pytest_generate_tests(metafunc):
    """vLLM turns async scheduling off on a CPU and on for a GPU. The interpreter is slow, so V2 has one of each."""
    if "is_async" in metafunc.fixturenames:
        values = {"v1": [False, True], "v2": [False], "latest": [True]}[metafunc.config.getoption("host")]
        metafunc.parametrize("is_async", values, ids=lambda value: "async" if value else "sync", scope="module")


@pytest.fixture(scope="session")
def host(request):
    return request.config.getoption("host")


@pytest.fixture
def log():
    """logitsmith's warnings and errors. A filter hears them, since a new engine takes the logger's handlers away."""
    messages, logger = [], logging.getLogger("vllm.logitsmith")

    def listen(record):
        messages.extend([record.getMessage()] * (record.levelno >= logging.WARNING))
        return True

    logger.addFilter(listen)
    yield messages
    logger.removeFilter(listen)
