# Every target but gpu-check sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
CPP := $(wildcard csrc/*.h csrc/*.cpp csrc/kernels/* tests/backends/*.cpp)
SOURCES := $(shell find src -type f -not -name '*.pyc')
WHERE := The command is $(BIN)/umbel. To call it umbel in this shell, run: . $(BIN)/activate

.PHONY: demo install test test-large base lowest sanitize release lint format bench gpu-check

demo: .venv/.built
	$(BIN)/umbel generate -m HuggingFaceTB/SmolLM2-135M-Instruct "Once upon a time" \
		-n 4 --temperature 0.8 --top-p 0.9 --max-tokens 100 --stats
	@echo "$(WHERE)"

install: .venv/.built
	@echo "$(WHERE)"

test: .venv/.built .venv/.test
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-large: .venv/.built .venv/.test
	$(BIN)/python -m pytest -m large $(ARGS)

base: build/wheel/.built
	PYTHON=$(PYTHON) scripts/check_base.sh build/wheel/*.whl

lowest: build/wheel/.built .venv/.test
	scripts/check_lowest.sh build/wheel/*.whl $(ARGS)

sanitize release: .venv/.built .venv/.test
	$(BIN)/python -m pytest -m $@

lint: .venv/.built .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.built .venv/.lint
	$(BIN)/python scripts/write_arguments.py
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

bench: .venv/.built .venv/.test
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it needs no network. Its Python is PYTHON if given, else .venv's.
gpu-check:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) \
		-m benchmarks.gpu_check $(ARGS)

.venv/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Umbel needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(INSTALL) 'pip>=25.1'
	@touch $@

.venv/.built: .venv/.made pyproject.toml CMakeLists.txt $(CPP)
	@echo "Installing Umbel and compiling its kernels takes about a minute."
	$(INSTALL) --editable .
	@touch $@

build/wheel/.built: .venv/.made pyproject.toml CMakeLists.txt $(CPP) $(SOURCES)
	rm -rf $(@D)
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir $(@D) .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.made pyproject.toml constraints.txt
	$(INSTALL) --group $*
	@touch $@
