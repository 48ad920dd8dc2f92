import sys
from pathlib import Path

import pytest

from logitsmith.cli import main
from tests.engine.tiny import save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder)
    return str(folder)


@pytest.fixture
def generate(model, capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its status, output and lines of diagnostics."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args, model=model, max_tokens="4"):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["generate", model, *(["--max-tokens", max_tokens] if max_tokens else []), *args])
        out, err = capsys.readouterr()
        return ended.value.code, out, [line for line in err.splitlines() if "compiling" not in line.lower()]

    return run


@pytest.fixture
def run_file(generate):
    def run(lines, *args, **options):
        Path("in.jsonl").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        status, _, err = generate("--input", "in.jsonl", "--output", "out.jsonl", *args, **options)
        return status, err

    return run
