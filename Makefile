CHECK_PYTHON := scripts/check_python.py
# The first Python on the PATH that MLX can use; macOS's own python3 is too old.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p $(CHECK_PYTHON) 2>/dev/null && echo $$p && exit; done; echo python3)
# No dot: iCloud marks all that is in a dot folder hidden, and Python skips an editable install's hidden .pth file.
VENV ?= venv
BIN := $(VENV)/bin

.PHONY: run test test-slow test-browser test-models stress verify lint install-service uninstall-service clean
# A half-made environment must not count as made.
.DELETE_ON_ERROR:

run: $(VENV)/.installed
	$(BIN)/mlxserve --thinking-budget 64 $(FLAGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal -m slow

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m browser

test-models: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m models

stress: $(VENV)/.installed-dev
	STRESS=1 $(BIN)/pytest -q -s -m 'not models' tests/trials tests/api/test_limits.py \
		tests/cache/test_disk.py tests/cache/test_eviction.py tests/engine/test_random_commands.py \
		tests/output/test_reader.py tests/runner/test_experts.py
	cd tests && $(abspath $(BIN))/python -m benchmarks.scale
	cd tests && $(abspath $(BIN))/python -m benchmarks.long_reply

verify: $(VENV)/.installed-dev
	$(BIN)/python scripts/verify.py $(FLAGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install-service: $(VENV)/.installed
	$(BIN)/mlxserve service install $$($(BIN)/mlxserve config | grep -q "^thinking_budget = unset" \
		&& echo --thinking-budget 64) $(FLAGS)

uninstall-service: $(VENV)/.installed
	$(BIN)/mlxserve service uninstall

clean:
	rm -rf $(VENV) dist .*_cache

$(BIN)/python:
	@$(PYTHON) $(CHECK_PYTHON)
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[vision,embeddings]'
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev,vision,embeddings]'
	@touch $@ $(VENV)/.installed
