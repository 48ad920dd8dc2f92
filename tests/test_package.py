"""What is shipped, and what it costs to import."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from logitsmith.cli import main

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "logitsmith"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def names(requirements):
    return [re.match(r"[\w.-]+", each)[0].lower().replace("_", "-") for each in requirements]


def modules_after(code):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_the_wheel_is_pure_python_and_holds_every_file_of_the_package(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "src" / "logitsmith", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    wanted = {path.relative_to(tmp_path / "src").as_posix() for path in tmp_path.glob("src/**/*") if path.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted
    assert {"logitsmith/server/inspector/static/index.html", "logitsmith/py.typed"} <= wanted


def test_the_import_loads_no_library():
    loaded = {name.partition(".")[0] for name in modules_after("import logitsmith") - modules_after("")}
    assert loaded - sys.stdlib_module_names == {"logitsmith"}


def test_the_sampler_loads_no_host_and_no_compiler_until_it_is_used():
    loaded = modules_after("from logitsmith import Processor, Sampler, SamplingParams")
    assert not loaded & {"transformers", "vllm", "logitsmith.hosts", "logitsmith.kernels.cpu", "fastapi", "valkey"}


def test_everything_that_the_source_imports_is_declared():
    nodes = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    with_others = {"llvmlite", "pydantic_core", "starlette", "triton"}  # come with a dependency
    with_others |= {"llama_cpp", "mlx", "mlx_lm", "sglang", "vllm"}  # the hosts, which their users install
    needed = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - with_others - {"logitsmith"}
    declared = names(PROJECT["dependencies"] + EXTRAS["serve"] + EXTRAS["valkey"])
    assert set(names(needed)) <= set(declared)


def test_every_requirement_is_pinned_for_development():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    required = names(PROJECT["dependencies"] + [each for extra in EXTRAS.values() for each in extra])
    assert set(required) - set(names(line for line in lines if "==" in line)) <= {"logitsmith", "triton"}


@pytest.mark.parametrize(
    ("extra", "args"),
    [("serve", ["serve", "model"]), ("valkey", ["generate", "model", "-p", "a", "--valkey-url", "valkey://127.0.0.1"])],
)
def test_a_missing_extra_gives_the_install_command(extra, args, monkeypatch, capsys):
    packages = names(EXTRAS[extra])
    monkeypatch.setitem(sys.modules, packages[-1], None)
    with pytest.raises(SystemExit, match="1"):
        main(args)
    assert capsys.readouterr().err.endswith(f"the `{extra}` extra: pip install {' '.join(packages)}\n")
