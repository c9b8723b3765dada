PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-clients lint docs benchmark benchmark-shapes benchmark-decoding benchmark-training benchmark-overheads check-accelerator check-h100-compile

demo: $(VENV)/has-jaxort
	$(BIN)/jaxort demo

test: $(VENV)/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 $(ARGS)

# In an environment of their own. They download their models.
test-clients:
	$(MAKE) VENV=$(VENV)-clients $(VENV)-clients/has-clients
	$(VENV)-clients/bin/pytest -rP --show-capture=stdout tests/clients $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jaxort
	$(BIN)/lint-imports

docs: $(VENV)/has-jaxort
	$(BIN)/python docs/list_operators.py

benchmark: $(VENV)/has-peers
	$(BIN)/python -m benchmarks $(ARGS)

benchmark-shapes: $(VENV)/has-peers
	$(BIN)/python -m benchmarks.streams $(ARGS)

benchmark-decoding benchmark-training benchmark-overheads: benchmark-%: $(VENV)/has-peers
	$(BIN)/python -m benchmarks.$* $(ARGS)

# In the environment at hand, which has the device's JAX, so that it needs no network.
check-accelerator:
	python3 -m benchmarks.accelerator $(ARGS)

check-h100-compile: $(VENV)/has-peers $(VENV)/has-cuda
	$(BIN)/python -m benchmarks.accelerator.cross_compile $(ARGS)

$(VENV)/has-jaxort: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

# OpenVINO's only other dependency is telemetry, and of silero-vad only its model is used.
$(VENV)/has-peers: $(VENV)/has-benchmark
	$(BIN)/pip install --quiet --no-deps openvino silero-vad
	touch $@

$(VENV)/has-%: $(VENV)/has-jaxort
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
