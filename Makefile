PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: train pixels notebooks test lint

train: $(VENV)/.base
	$(BIN)/python examples/train_cartpole.py $(ARGS)

pixels: $(VENV)/.atari
	$(BIN)/dqn-lessons train pixels --out runs/pixels --resume $(ARGS)
	@echo "Watch it: $(BIN)/dqn-lessons record runs/pixels --out pong.gif"
	@echo "Score it: $(BIN)/dqn-lessons evaluate runs/pixels --episodes 10"

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter lab examples/notebooks $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# mypy cannot follow callbacks/ and wrappers/ into an editable install, so it reads an installed copy.
lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	rm -rf build
	$(INSTALL) --no-deps --target build/lint .
	cd build/lint && $(abspath $(BIN))/mypy --config-file ../../setup.cfg --cache-dir ../../.mypy_cache \
		sb3_dqn_lessons ../../examples ../../benchmarks

$(VENV)/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV), which takes a minute or two."
	$(INSTALL) --editable .
	touch $@

$(VENV)/.atari: $(VENV)/.base
	$(INSTALL) --only-binary ale-py --editable ".[atari,video]" || { \
		echo "ale-py has no build for Python 3.15 yet. There, run: make pixels PYTHON=python3.14 VENV=.venv-3.14"; \
		exit 1; }
	touch $@

$(VENV)/.notebooks: $(VENV)/.base
	$(INSTALL) --editable ".[notebooks]"
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable ".[test]"
	touch $@

$(VENV)/.lint: $(VENV)/.test
	$(INSTALL) --editable ".[lint]"
	touch $@
