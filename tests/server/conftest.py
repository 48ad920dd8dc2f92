import json

import jsonschema
import pytest

from tests.engine.tiny import save_model
from tests.manual import ROOT
from tests.server.live import KEY, LiveServer

OPENAI_SCHEMAS = ROOT.parent / "shared" / "data" / "openai-schemas.json"
PROCESSORS = ["tests.engine.tiny:Script", *(f"tests.server.parts:{name}" for name in ("Slow", "Gate"))]


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_model(folder)
    return folder


@pytest.fixture(scope="session")
def start_server(tiny_folder, tmp_path_factory):
    """Starts a server of the tiny model, named `tiny`, with further flags. Use the result in a `with`."""

    def start(*flags, **options):
        registered = [flag for name in PROCESSORS for flag in ("--processor", name)]
        log = tmp_path_factory.mktemp("server") / "log"
        return LiveServer(tiny_folder, log, "--served-model-name", "tiny", *registered, *flags, **options)

    return start


@pytest.fixture(scope="session")
def shared_server(start_server):
    with start_server() as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The tiny model's server, shared by all tests. Each must leave it idle, with nothing in its log."""
    yield shared_server
    shared_server.wait_until_idle()
    assert "Traceback" not in shared_server.log.read_text()


@pytest.fixture(scope="session")
def guarded_server(start_server):
    """The tiny model behind `KEY`, with two more processors, and room for two choices in the batch and two queued."""
    flags = [f"--processor=tests.server.parts:{name}" for name in ("Echo", "Opaque")]
    with start_server("--max-batch-size", 2, "--max-queue", 2, *flags, api_key=KEY) as server:
        yield server


@pytest.fixture(scope="session")
def small_server(start_server):
    """With 32 places, 12 MiB for requests, and little patience."""
    sizes = ["--max-batch-size", 16, "--max-queue", 16, "--request-memory-mib", 12, "--stall-seconds", 2]
    with start_server(
        *sizes, *(f"--processor=tests.server.parts:{name}" for name in ("Busy", "Endless", "Refusing"))
    ) as server:
        yield server


@pytest.fixture(scope="session")
def conforms():
    """Checks a reply against the named schema of OpenAI's API description."""
    if not OPENAI_SCHEMAS.exists():
        pytest.skip(f"{OPENAI_SCHEMAS.name} is not beside the checkout")
    schemas = json.loads(OPENAI_SCHEMAS.read_text("utf-8"))
    return lambda name, value: jsonschema.Draft202012Validator(schemas | {"$ref": f"#/$defs/{name}"}).validate(value)


@pytest.fixture(scope="session")
def real_server(model_name, tmp_path_factory):
    """SmolLM2's server, shared by all tests."""
    with LiveServer(model_name, tmp_path_factory.mktemp("server") / "log") as server:
        yield server
