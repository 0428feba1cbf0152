# Each target first sets up what it needs, in .venv and .tools. Pass more arguments in ARGS.
PYTHON ?= python3
BIN := .venv/bin
# Our CPU platform has run on this release's own dependencies, such as its torch.
INSTALL := $(BIN)/pip install $(PIP_FLAGS) sglang==0.5.23 --editable
BUILT_FROM := pyproject.toml setup.py $(wildcard python/sglang_spec/cpu/csrc/*)

.PHONY: demo test lint differential paced gpu gpu-bundle

demo: .venv/.product
	@$(BIN)/sglang-spec demo $(ARGS)

test: .venv/.tools
	deploy/fetch-tools
	@# Or each of the first servers would compile the same loops.
	printf '%s\n' target.planner drafter.scheduler | xargs -P 2 -I % $(BIN)/python -c \
		'import sglang_spec.policy.%, sglang_spec.protocol.compiled as c; c.compile_all()'
	$(BIN)/pytest --numprocesses 2 $(ARGS)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

differential: .venv/.tools
	$(BIN)/pytest test/serving/test_differential.py -k a_real_drafter --requests 1000 -s $(ARGS)

paced: .venv/.tools
	$(BIN)/python -m benchmark.paced $(ARGS)

gpu: .venv/.tools
	benchmark/gpu.sh $(ARGS)

gpu-bundle: .venv/.tools
	$(BIN)/python -m benchmark.bundle.build $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.product: $(BUILT_FROM) | $(BIN)/pip
	@echo "Installing SGLang and the plugin. The first time, this takes minutes and 11 GB of disk."
	$(INSTALL) .
	@touch $@

.venv/.tools: $(BUILT_FROM) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.product
