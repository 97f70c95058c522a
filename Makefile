# Every target does its own set-up: in .venv, or in an overlay on the environment of PYTHON.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

# The versions that the tests and the docs' figures hold for.
TORCH := torch==2.13.0
FRAMEWORKS := deepspeed==0.20.3 megatron-core==0.16.1 paddlepaddle==3.3.1 torchao==0.18.0
TORCH_INDEXES := https://download.pytorch.org/whl

# For install-overlay, test-gpu and gpu-wheels. CASES takes pytest's options, such as -k speed.
OVERLAY = .overlay
WHEELS = .wheels
WHEELS_PYTHON = 3.12
DEVICE = $(or $(BENCH_TEST_DEVICE),cuda)
FIGURES = gpu-figures.json
CASES =
# test-gpu stops after this many seconds. A CPU is given all the time that it needs.
TIME_LIMIT = $(if $(filter cpu,$(DEVICE)),,570)

# For test-full. tox finds a python3.12 on the PATH by itself, but not one that pyenv keeps inactive.
PYTHON_312 = $(lastword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python))

CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"bench needs Python 3.11 or later; name one, as in: make demo PYTHON=python3.11")'
# The environment's own torch or, if it has none, the one that `make install` put in .venv.
PYTHON_HAS_TORCH = $(shell $(PYTHON) -c 'import importlib.util as u; print(u.find_spec("torch") or "")')
TORCH_PYTHON = $(if $(PYTHON_HAS_TORCH),$(PYTHON),$(or $(wildcard $(BIN)/python),$(PYTHON)))
FROM_WHEELS = $(if $(wildcard $(WHEELS)),--wheels $(WHEELS))

.PHONY: demo install install-overlay dev test test-fast test-full test-gpu gpu-wheels lint generate

# The example has a bug, so `watch` must exit with 3. Any other outcome fails the demo.
demo: install
	$(BIN)/bench watch --steps 10 -- $(BIN)/python examples/train.py; test $$? -eq 3
	@echo "bench has found the bug in examples/train.py. Next, it compares four frameworks."
	$(BIN)/bench run --framework megatron --framework paddle --framework fsdp \
		--framework deepspeed --paired

test: dev .venv/.model-distilbert+distilgpt2 .venv/.tokenizer-HuggingFaceTB+SmolLM2-135M-Instruct
	$(BIN)/tox run -e test

test-fast: dev
	$(BIN)/tox run -e fast

test-full: dev .venv/.model-distilbert+distilgpt2 .venv/.model-openai-community+gpt2 \
		.venv/.model-HuggingFaceTB+SmolLM2-135M .venv/.tokenizer-HuggingFaceTB+SmolLM2-135M-Instruct
	$(BIN)/tox run -e full
	$(BIN)/tox run -e megatron-newest $(addprefix --discover ,$(PYTHON_312))

test-gpu: export BENCH_TEST_DEVICE := $(DEVICE)
test-gpu: export BENCH_TEST_DEADLINE := $(if $(TIME_LIMIT),$(shell expr `date +%s` + $(TIME_LIMIT)))
test-gpu:
	@$(CHECK_PYTHON)
	@$(TORCH_PYTHON) -m tests.gpu.require_gpu
	$(TORCH_PYTHON) -m tools.overlay $(OVERLAY) --with-tests $(FROM_WHEELS)
	$(OVERLAY)/bin/python -m tests.gpu $(FIGURES) $(CASES)

gpu-wheels:
	@$(CHECK_PYTHON)
	$(PYTHON) -m tools.wheels $(WHEELS) --python $(WHEELS_PYTHON) --pins $(FRAMEWORKS)

install-overlay:
	@$(CHECK_PYTHON)
	$(PYTHON) -m tools.overlay $(OVERLAY) $(FROM_WHEELS)

lint: dev
	$(BIN)/tox run -e lint,types

generate: dev
	$(BIN)/python -m tools.generate

install: .venv/.installed
dev: .venv/.dev

.venv/.torch: Makefile
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip
	@build=$$($(BIN)/python -m tools.torch_build) && echo "Installing torch's $$build build..." && \
	if [ $$build = default ]; then $(PIP) '$(TORCH)'; \
	else $(PIP) "$(TORCH)+$$build" 2>/dev/null || \
		$(PIP) "$(TORCH)+$$build" --index-url $(TORCH_INDEXES)/$$build; fi
	@touch $@

.venv/.installed: .venv/.torch pyproject.toml $(wildcard plugins/*/pyproject.toml)
	$(PIP) $(FRAMEWORKS) -e '.[transformers]' \
		-e 'plugins/megatron[framework]' -e 'plugins/paddle[cpu]' \
		-e 'plugins/fsdp[framework]' -e 'plugins/deepspeed[framework]' -e plugins/infinitrain \
		-e plugins/logs -e plugins/watch
	@touch $@

.venv/.dev: .venv/.installed
	$(PIP) -e '.[dev]'
	@touch $@

.venv/.tokenizer-%: | .venv/.installed
	@$(BIN)/hf download --quiet $(subst +,/,$*) config.json tokenizer.json tokenizer_config.json \
		&& touch $@ || echo "$(subst +,/,$*) could not be downloaded; its tests will be skipped."

.venv/.model-%: | .venv/.installed
	@$(BIN)/hf download --quiet $(subst +,/,$*) config.json tokenizer.json model.safetensors \
		&& touch $@ || echo "$(subst +,/,$*) could not be downloaded; its tests will be skipped."
