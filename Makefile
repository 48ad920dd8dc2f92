PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start many processes, which need their bytecode kept and must not spin while another wants the core.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q --numprocesses 2

.PHONY: demo test test-browser test-builds test-clients valkey lint bench

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed valkey
	$(PYTEST) --dist loadgroup -m "not browser and not builds and not clients"

test-browser: $(VENV)/installed
	$(PYTEST) --dist loadfile -m browser tests/server/browser

test-builds: $(VENV)/installed
	$(PYTEST) --dist loadfile -m builds

test-clients: $(VENV)/installed
	$(BIN)/python -m pytest -q -m clients tests/clients

# The telemetry tests start a server from PATH, or else this one. With neither they skip, and say why.
valkey:
	@if command -v valkey-server || command -v redis-server || test -x .venv-valkey/bin/valkey-server; then :; \
	elif command -v micromamba; then \
		micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-valkey" --override-channels -c conda-forge valkey-server \
		|| echo "Valkey could not be installed, so its tests will skip." >&2; \
	else echo "There is no Valkey, Redis or micromamba on PATH, so the Valkey tests will skip." >&2; fi >/dev/null

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/logitsmith bench

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

include hosts.mk
