import sys

import pytest

from logitsmith.cli import main
from tests.plugins.parts import forget_modules_in

MODULE = '''
import pydantic
from logitsmith import Processor

class Pick(Processor):
    """Forces one token.

    This paragraph is not listed.
    """

    name = "pick"

    class Config(pydantic.BaseModel):
        token: int = pydantic.Field(description="The token to force.")
        tags: list[str] | None = None

    def edit(self, history, edits):
        edits.force(self.config.token)

class Rival(Pick):
    pass

class Keyed(Processor):
    name = "keyed"

    class Settings(pydantic.BaseModel):
        key: str
        token: int = 1

    def edit(self, history, edits):
        edits.force(self.settings.token)

def function(output_ids, logits):
    return logits
'''


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, which holds `mine.py`. What is imported from it is forgotten afterwards."""
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield tmp_path
    forget_modules_in(tmp_path)


@pytest.fixture
def install(folder, monkeypatch):
    """Lays out a package's metadata as pip does, with the entry points given."""

    def run(**entry_points):
        info = folder / "acme-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[logitsmith.processors]", *lines]))
        monkeypatch.syspath_prepend(folder)

    return run


@pytest.fixture
def cli(capsys, folder):
    """Runs the command line, and returns its status, output and diagnostics."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(args)
        return ended.value.code, *capsys.readouterr()

    return run
